"""Everything that a plugin may import from core. Only `hookimpl` and `lazy` load at once."""

from typing import TYPE_CHECKING

from areno.hookspecs import Loaders as Loaders
from areno.hookspecs import hookimpl as hookimpl
from areno.lazy import exporter
from areno.lazy import lazy as lazy

if TYPE_CHECKING:
    from areno.agents.episode import Episode as Episode
    from areno.agents.episode import Turn as Turn
    from areno.chat import Chat as Chat
    from areno.chat import as_chat as as_chat
    from areno.config import ModelRole as ModelRole
    from areno.conversation import encode_response as encode_response
    from areno.conversation import encode_text as encode_text
    from areno.conversation import encode_turns as encode_turns
    from areno.data.layouts import tools_of as tools_of
    from areno.data.rows import Row as Row
    from areno.data.rows import check_size as check_size
    from areno.data.rows import check_text_or_chat as check_text_or_chat
    from areno.device import upload as upload
    from areno.engine.engine import TokenEvent as TokenEvent
    from areno.engine.sampler import Odds as Odds
    from areno.engine.service import Service as Service
    from areno.engine.service import Stopped as Stopped
    from areno.errors import ArenoError as ArenoError
    from areno.forest import Forest as Forest
    from areno.forest import PageTable as PageTable
    from areno.forest import Visibility as Visibility
    from areno.images import ImageReader as ImageReader
    from areno.images import Prepared as Prepared
    from areno.images import images_in as images_in
    from areno.images import is_image as is_image
    from areno.launcher import launched_size as launched_size
    from areno.learner.loss import Loss as Loss
    from areno.learner.loss import LossBatch as LossBatch
    from areno.learner.loss import Terms as Terms
    from areno.learner.loss import declared as declared
    from areno.learner.loss import loss as loss
    from areno.nn.adapter import DENSE_WEIGHT_NAMES as DENSE_WEIGHT_NAMES
    from areno.nn.adapter import SPARSE_WEIGHT_NAMES as SPARSE_WEIGHT_NAMES
    from areno.nn.adapter import ModelAdapter as ModelAdapter
    from areno.nn.adapter import Place as Place
    from areno.nn.adapter import WeightNames as WeightNames
    from areno.nn.adapter import dense_decoder as dense_decoder
    from areno.nn.adapter import renamed as renamed
    from areno.nn.adapter import stretched as stretched
    from areno.nn.attention import Attention as Attention
    from areno.nn.attention import attend as attend
    from areno.nn.attention import heads_divide as heads_divide
    from areno.nn.cache import Cache as Cache
    from areno.nn.cache import Mixer as Mixer
    from areno.nn.decoder import Block as Block
    from areno.nn.decoder import Decoder as Decoder
    from areno.nn.decoder import DecoderConfig as DecoderConfig
    from areno.nn.experts import Experts as Experts
    from areno.nn.experts import Router as Router
    from areno.nn.experts import SparseMLP as SparseMLP
    from areno.nn.layers import Embedding as Embedding
    from areno.nn.layers import GatedMLP as GatedMLP
    from areno.nn.layers import Linear as Linear
    from areno.nn.layers import RMSNorm as RMSNorm
    from areno.nn.recurrent import DeltaMixer as DeltaMixer
    from areno.nn.rope import Rotary as Rotary
    from areno.nn.sharding import shrink as shrink
    from areno.nn.vision import Vision as Vision
    from areno.ops import attention as attention
    from areno.ops import delta_rule as delta_rule
    from areno.ops import geglu as geglu
    from areno.ops import linear as linear
    from areno.ops.dispatch import Kernels as Kernels
    from areno.parallel.follower import follow_if_launched as follow_if_launched
    from areno.parallel.group import Group as Group
    from areno.replies import Part as Part
    from areno.replies import ReplyReader as ReplyReader
    from areno.replies import Text as Text
    from areno.replies import unfinished_marker as unfinished_marker
    from areno.rewards.record import RewardRecord as RewardRecord
    from areno.run.algorithm import Algorithm as Algorithm
    from areno.run.config import RewardConfig as RewardConfig
    from areno.run.config import RolloutConfig as RolloutConfig
    from areno.run.config import RunConfig as RunConfig
    from areno.run.samples import Sample as Sample
    from areno.run.settings import PathOrName as PathOrName
    from areno.run.step import Step as Step
    from areno.sequences import RolloutSequence as RolloutSequence
    from areno.sequences import SamplingParams as SamplingParams
    from areno.sequences import TrainSequence as TrainSequence
    from areno.serving import Servable as Servable
    from areno.tagged_calls import TaggedParser as TaggedParser
    from areno.tokens import ids_of as ids_of
    from areno.tool_parsers import Schemas as Schemas
    from areno.tool_parsers import ToolCall as ToolCall
    from areno.tool_parsers import ToolParser as ToolParser
    from areno.tool_parsers import choose_parser as choose_parser
    from areno.tool_parsers import json_call as json_call
    from areno.tool_parsers import read_json as read_json
    from areno.trackers import TrackedRun as TrackedRun
    from areno.trackers import Tracker as Tracker
    from areno.usercode import load_named as load_named

_HOMES = {
    "SPARSE_WEIGHT_NAMES": "areno.nn.adapter",
    "WeightNames": "areno.nn.adapter",
    "renamed": "areno.nn.adapter",
    "SparseMLP": "areno.nn.experts",
    "TaggedParser": "areno.tagged_calls",
    "ImageReader": "areno.images",
    "Prepared": "areno.images",
    "images_in": "areno.images",
    "is_image": "areno.images",
    "ids_of": "areno.tokens",
    "Place": "areno.nn.adapter",
    "stretched": "areno.nn.adapter",
    "attend": "areno.nn.attention",
    "heads_divide": "areno.nn.attention",
    "Cache": "areno.nn.cache",
    "Mixer": "areno.nn.cache",
    "Experts": "areno.nn.experts",
    "Router": "areno.nn.experts",
    "Embedding": "areno.nn.layers",
    "DeltaMixer": "areno.nn.recurrent",
    "shrink": "areno.nn.sharding",
    "Vision": "areno.nn.vision",
    "Group": "areno.parallel.group",
    "linear": "areno.ops",
    "attention": "areno.ops",
    "geglu": "areno.ops",
    "delta_rule": "areno.ops",
    "upload": "areno.device",
    "PageTable": "areno.forest",
    "follow_if_launched": "areno.parallel.follower",
    "launched_size": "areno.launcher",
    "Stopped": "areno.engine.service",
    "Episode": "areno.agents.episode",
    "Turn": "areno.agents.episode",
    "RolloutSequence": "areno.sequences",
    "ToolCall": "areno.tool_parsers",
    "ToolParser": "areno.tool_parsers",
    "Schemas": "areno.tool_parsers",
    "choose_parser": "areno.tool_parsers",
    "json_call": "areno.tool_parsers",
    "read_json": "areno.tool_parsers",
    "Part": "areno.replies",
    "ReplyReader": "areno.replies",
    "Text": "areno.replies",
    "unfinished_marker": "areno.replies",
    "Servable": "areno.serving",
    "Service": "areno.engine.service",
    "TokenEvent": "areno.engine.engine",
    "Odds": "areno.engine.sampler",
    "SamplingParams": "areno.sequences",
    "check_size": "areno.data.rows",
    "Chat": "areno.chat",
    "as_chat": "areno.chat",
    "tools_of": "areno.data.layouts",
    "RewardRecord": "areno.rewards.record",
    "ModelRole": "areno.config",
    "encode_response": "areno.conversation",
    "encode_text": "areno.conversation",
    "encode_turns": "areno.conversation",
    "ArenoError": "areno.errors",
    "Forest": "areno.forest",
    "Visibility": "areno.forest",
    "Loss": "areno.learner.loss",
    "LossBatch": "areno.learner.loss",
    "Terms": "areno.learner.loss",
    "declared": "areno.learner.loss",
    "loss": "areno.learner.loss",
    "DENSE_WEIGHT_NAMES": "areno.nn.adapter",
    "ModelAdapter": "areno.nn.adapter",
    "dense_decoder": "areno.nn.adapter",
    "Attention": "areno.nn.attention",
    "Block": "areno.nn.decoder",
    "Decoder": "areno.nn.decoder",
    "DecoderConfig": "areno.nn.decoder",
    "GatedMLP": "areno.nn.layers",
    "Linear": "areno.nn.layers",
    "RMSNorm": "areno.nn.layers",
    "Rotary": "areno.nn.rope",
    "Kernels": "areno.ops.dispatch",
    "Algorithm": "areno.run.algorithm",
    "PathOrName": "areno.run.settings",
    "RewardConfig": "areno.run.config",
    "RolloutConfig": "areno.run.config",
    "RunConfig": "areno.run.config",
    "Row": "areno.data.rows",
    "check_text_or_chat": "areno.data.rows",
    "Sample": "areno.run.samples",
    "Step": "areno.run.step",
    "load_named": "areno.usercode",
    "TrackedRun": "areno.trackers",
    "Tracker": "areno.trackers",
    "TrainSequence": "areno.sequences",
}
__all__ = ["Loaders", "hookimpl", "lazy", *_HOMES]
__getattr__ = exporter(__name__, _HOMES)
