"""Takes memory back from the KV caches, when a reloaded stage needs a second copy of weights that it has shared.

The first plan gave the pools what sharing saves. But during a rollout a GPU has both the old weights and the new.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from omni_backend.worker.memory_plan import MemoryBudget, MemoryPlan, bytes_shared_with_others


def plans_with_smaller_pools(plan: MemoryPlan, replaced: Sequence[MemoryBudget]) -> Iterator[MemoryPlan]:
    """Yields plans that leave room for a second copy. `replaced` are the reloaded stage's budgets, which `plan` lacks.

    The first takes the memory only from the models that have shared with that stage, and the second from all.
    """
    sharers = [model for model in plan if any(bytes_shared_with_others(old, {model: plan[model]}) for old in replaced)]
    last = plan
    for models in (sharers, list(plan)):
        smaller = _with_smaller_pools(plan, replaced, models)
        if smaller != last:
            yield smaller
        last = smaller


def least_disruptive(plans: Sequence[MemoryPlan], model: str) -> MemoryPlan:
    """Returns the first plan that gives the model at least half of its largest pool, if possible without offloading."""
    resident = [plan for plan in plans if not any(rank.offloads for rank in plan.get(model, ()))]
    if not resident:
        return plans[0]
    pools = [min((rank.pool for rank in plan.get(model, ())), default=0) for plan in resident]
    return next(plan for plan, pool in zip(resident, pools, strict=True) if 2 * pool >= max(pools))


def _with_smaller_pools(plan: MemoryPlan, replaced: Sequence[MemoryBudget], models: Collection[str]) -> MemoryPlan:
    """The pools on a GPU all give up the same fraction of their spare bytes. So does the reloaded stage's."""
    ranks = [*replaced, *(rank for model in models for rank in plan[model])]
    fractions = {}
    for old in replaced:
        spare = sum(rank.spare_pool for rank in ranks if rank.gpu == old.gpu)
        fractions[old.gpu] = min(bytes_shared_with_others(old, plan) / max(spare, 1), 1.0)

    def smaller(rank: MemoryBudget) -> MemoryBudget:
        given_up = int(rank.spare_pool * fractions.get(rank.gpu, 0.0))
        return replace(rank, pool=rank.pool - given_up, spare_pool=rank.spare_pool - given_up)

    return plan | {model: tuple(map(smaller, plan[model])) for model in models}
