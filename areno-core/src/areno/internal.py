"""What areno-kernels and areno-serve need beyond the plugin API.

Any of it may change in any release. Our own distributions require core's exact version.
"""

from typing import TYPE_CHECKING

from areno.lazy import exporter

if TYPE_CHECKING:
    from areno.agents.episode import Episode as Episode
    from areno.agents.episode import Turn as Turn
    from areno.choices import AttnBackend as AttnBackend
    from areno.choices import Device as Device
    from areno.choices import Hub as Hub
    from areno.choices import Precision as Precision
    from areno.data.rows import check_size as check_size
    from areno.device import upload as upload
    from areno.engine.engine import TokenEvent as TokenEvent
    from areno.engine.sampler import Odds as Odds
    from areno.engine.service import Service as Service
    from areno.engine.service import Stopped as Stopped
    from areno.extras import import_extra as import_extra
    from areno.forest import PageTable as PageTable
    from areno.forest import Visibility as Visibility
    from areno.images import images_in as images_in
    from areno.images import is_image as is_image
    from areno.launcher import launched_size as launched_size
    from areno.ops import attention as attention
    from areno.ops import delta_rule as delta_rule
    from areno.ops.dispatch import Kernels as Kernels
    from areno.parallel.follower import follow_if_launched as follow_if_launched
    from areno.reasoning import opens_reasoning as opens_reasoning
    from areno.replies import ReplyReader as ReplyReader
    from areno.replies import Text as Text
    from areno.replies import unfinished_marker as unfinished_marker
    from areno.serving import Servable as Servable
    from areno.tokens import ids_of as ids_of
    from areno.tool_parsers import choose_parser as choose_parser

_, __getattr__ = exporter(__name__, __file__)
