"""What areno-kernels and areno-serve need beyond the plugin API.

Any of it may change in any release. Our own distributions require core's exact version.
"""

from typing import TYPE_CHECKING

from areno.base.plugins.lazy import exporter

if TYPE_CHECKING:
    from areno.agents.episode import Episode as Episode
    from areno.agents.episode import Turn as Turn
    from areno.base.choices import AttnBackend as AttnBackend
    from areno.base.choices import Device as Device
    from areno.base.choices import Hub as Hub
    from areno.base.choices import Precision as Precision
    from areno.base.device import upload as upload
    from areno.base.errors import import_extra as import_extra
    from areno.batch.forest import PageTable as PageTable
    from areno.batch.forest import Visibility as Visibility
    from areno.batch.tokens import ids_of as ids_of
    from areno.chat.images import images_in as images_in
    from areno.chat.images import is_image as is_image
    from areno.chat.replies import ReplyReader as ReplyReader
    from areno.chat.replies import Text as Text
    from areno.chat.replies import opens_reasoning as opens_reasoning
    from areno.chat.replies import unfinished_marker as unfinished_marker
    from areno.chat.tool_parsers import choose_parser as choose_parser
    from areno.data.rows import check_size as check_size
    from areno.distributed.launcher import launched_size as launched_size
    from areno.distributed.worker_loop import run_worker_if_launched as run_worker_if_launched
    from areno.engine.engine import TokenEvent as TokenEvent
    from areno.engine.sampler import TopLogprobs as TopLogprobs
    from areno.engine.service import EngineService as EngineService
    from areno.engine.service import EngineStopped as EngineStopped
    from areno.ops import attention as attention
    from areno.ops import delta_rule as delta_rule
    from areno.ops.dispatch import Kernels as Kernels
    from areno.trainer.serving import Servable as Servable

_, __getattr__ = exporter(__name__, __file__)
