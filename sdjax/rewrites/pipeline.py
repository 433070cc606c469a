"""Which passes run on which platform, and in what order."""

from collections.abc import Callable

from sdjax.rewrites.batch_norm import fold_batch_norms
from sdjax.rewrites.dead_code import without_dead_code
from sdjax.rewrites.depthwise import unroll_depthwise
from sdjax.rewrites.editor import Job
from sdjax.rewrites.layout import put_channels_last
from sdjax.rewrites.panels import use_panels
from sdjax.rewrites.pointwise import convolutions_as_products
from sdjax.rewrites.pooling import unroll_pools
from sdjax.rewrites.siblings import merge_siblings
from sdjax.rewrites.subexpressions import merge_subexpressions
from sdjax.rewrites.trace import Trace
from sdjax.rewrites.winograd import use_winograd

Pass = Callable[[Trace, Job], Trace]

# A pass is entered for a platform once it has been measured there.
PASSES: dict[str, list[Pass]] = {
    "cpu": [
        put_channels_last,
        fold_batch_norms,
        use_winograd,
        unroll_depthwise,
        convolutions_as_products,
        unroll_pools,
        merge_siblings,
        use_panels,
    ]
}


def optimise(trace: Trace, job: Job, platform: str) -> Trace:
    trace = without_dead_code(trace)
    for each in (merge_subexpressions, *PASSES.get(platform, ())):
        if (changed := each(trace, job)) is not trace:
            trace = without_dead_code(changed)
    return trace
