"""The plugin API. Most names load on first use, so that listing plugins imports no torch."""

from typing import TYPE_CHECKING

from areno.base.plugins.hookspecs import API_VERSION as API_VERSION
from areno.base.plugins.hookspecs import Loaders as Loaders
from areno.base.plugins.hookspecs import hookimpl as hookimpl
from areno.base.plugins.lazy import exporter
from areno.base.plugins.lazy import lazy as lazy

if TYPE_CHECKING:
    from areno.base.config import ModelRole as ModelRole
    from areno.base.errors import ArenoError as ArenoError
    from areno.base.plugins.usercode import load_named as load_named
    from areno.batch.forest import Forest as Forest
    from areno.batch.sequences import RolloutSequence as RolloutSequence
    from areno.batch.sequences import SamplingParams as SamplingParams
    from areno.batch.sequences import TrainSequence as TrainSequence
    from areno.chat.chat import Chat as Chat
    from areno.chat.chat import as_chat as as_chat
    from areno.chat.conversation import encode_response as encode_response
    from areno.chat.conversation import encode_text as encode_text
    from areno.chat.conversation import encode_turns as encode_turns
    from areno.chat.images import ImageReader as ImageReader
    from areno.chat.images import Prepared as Prepared
    from areno.chat.tool_parsers import Schemas as Schemas
    from areno.chat.tool_parsers import TaggedParser as TaggedParser
    from areno.chat.tool_parsers import ToolCall as ToolCall
    from areno.chat.tool_parsers import ToolParser as ToolParser
    from areno.chat.tool_parsers import json_call as json_call
    from areno.chat.tool_parsers import read_json as read_json
    from areno.data.layouts import tools_of as tools_of
    from areno.data.rows import Row as Row
    from areno.data.rows import check_text_or_chat as check_text_or_chat
    from areno.distributed.group import Group as Group
    from areno.learner.loss import Loss as Loss
    from areno.learner.loss import LossBatch as LossBatch
    from areno.learner.loss import Terms as Terms
    from areno.learner.loss import declared as declared
    from areno.learner.loss import loss as loss
    from areno.nn.adapter import ModelAdapter as ModelAdapter
    from areno.nn.adapter import Place as Place
    from areno.nn.adapter import WeightNames as WeightNames
    from areno.nn.adapter import renamed as renamed
    from areno.nn.attention import Attention as Attention
    from areno.nn.attention import attend as attend
    from areno.nn.attention import heads_divide as heads_divide
    from areno.nn.cache import Cache as Cache
    from areno.nn.cache import Mixer as Mixer
    from areno.nn.decoder import Block as Block
    from areno.nn.decoder import Decoder as Decoder
    from areno.nn.decoder import DecoderConfig as DecoderConfig
    from areno.nn.dense import DENSE_WEIGHT_NAMES as DENSE_WEIGHT_NAMES
    from areno.nn.dense import SPARSE_WEIGHT_NAMES as SPARSE_WEIGHT_NAMES
    from areno.nn.dense import dense_decoder as dense_decoder
    from areno.nn.dense import require_silu as require_silu
    from areno.nn.dense import stretched as stretched
    from areno.nn.experts import Experts as Experts
    from areno.nn.experts import Router as Router
    from areno.nn.experts import SparseMLP as SparseMLP
    from areno.nn.layers import Embedding as Embedding
    from areno.nn.layers import GatedMLP as GatedMLP
    from areno.nn.layers import Linear as Linear
    from areno.nn.layers import RMSNorm as RMSNorm
    from areno.nn.recurrent import DeltaMixer as DeltaMixer
    from areno.nn.rope import Rotary as Rotary
    from areno.nn.sharding import Splittable as Splittable
    from areno.nn.sharding import shrink as shrink
    from areno.nn.vision import Vision as Vision
    from areno.ops import geglu as geglu
    from areno.ops import linear as linear
    from areno.rewards.record import RewardRecord as RewardRecord
    from areno.run.algorithm import Algorithm as Algorithm
    from areno.run.config import RewardConfig as RewardConfig
    from areno.run.config import RolloutConfig as RolloutConfig
    from areno.run.config import RunConfig as RunConfig
    from areno.run.data import Example as Example
    from areno.run.rollout.samples import Sample as Sample
    from areno.run.settings import PathOrName as PathOrName
    from areno.run.step import Step as Step
    from areno.run.trackers import TrackedRun as TrackedRun
    from areno.run.trackers import Tracker as Tracker

_names, __getattr__ = exporter(__name__, __file__)
__all__ = ["API_VERSION", "Loaders", "hookimpl", "lazy", *_names]
