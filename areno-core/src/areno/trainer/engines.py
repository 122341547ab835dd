"""A replica's scheduler and engine, sized by the memory plan."""

from typing import TypeVar

from areno.base.config import ArenoConfig
from areno.engine.engine import Engine
from areno.engine.pages import PagePool
from areno.engine.scheduler import Scheduler
from areno.engine.states import StatePool
from areno.engine.windows import WindowPool
from areno.trainer.memory_plan import MemoryPlan

E = TypeVar("E", bound=Engine)


def new_scheduler(plan: MemoryPlan, config: ArenoConfig) -> Scheduler:
    page = config.runtime.kv_block_size
    windows = WindowPool(plan.window, plan.window_pages, page) if plan.window else None
    states = StatePool(plan.state_slots) if plan.state_slots else None
    return Scheduler(PagePool(plan.cache_pages, page), 1, plan.pass_tokens, windows, states)


def configured(engine: E, plan: MemoryPlan, config: ArenoConfig) -> E:
    engine.max_running_seqs = plan.max_running_seqs
    engine.max_running = config.max_running_prompts
    engine.records_routes &= config.trains
    return engine
