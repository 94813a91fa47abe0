"""The fixes for a `tf.data` pipeline."""

from collections.abc import Iterator

from ...analysis.input_supply import InputSupply
from ...records.setup import Pipeline
from ...records.units import size
from .fix import Fix, Options
from .samples import line_fixes
from .workers import may_use, more_cores

# A map that takes no longer than this for a sample spends its time on starting ops, not in them.
MAX_OVERHEAD_S = 0.0005

_PREFETCH = "end the pipeline with .prefetch(tf.data.AUTOTUNE)"


def tf_data_options(supply: InputSupply) -> Options:
    """What can be done about this pipeline's stages."""
    pipeline = supply.pipeline
    # No stage keeps up with the steps while it waits for them to ask.
    also = f", and {_PREFETCH}" if pipeline.prefetch is False else ""
    fixes = [fix._replace(action=fix.action + also) for fix in _stage_fixes(supply)]
    if pipeline.prefetch is False:
        why = "The pipeline waits for the step to ask."
        fixes.insert(0, Fix(_PREFETCH, supply.gain_with_prefetch_s(), None, "no-prefetch", why))
    if pipeline.python_stage:
        why = f"A {pipeline.python_stage} stage runs Python, which holds the GIL."
        return Options(fixes, "python-in-pipeline", why)
    last_resort = more_cores(supply)
    if supply.cores > 1 and (supply.cores_in_use or 0) < supply.cores / 2:
        action = "find the slow stage with the TensorFlow Profiler, and run it in parallel"
        if supply.repeated_share and not pipeline.cache:
            action += ", or store its output with cache(), ahead of any shuffle or random op"
        last_resort = Fix(action, supply.wait_s)
    elif last_resort.cause:
        last_resort = last_resort._replace(why=f"It computes, and {may_use(supply)}.")
    return Options(fixes, last_resort=last_resort)


def _stage_fixes(supply: InputSupply) -> Iterator[Fix]:
    pipeline = supply.pipeline
    if pipeline.cache == "cut-short" and supply.repeated_share:
        yield Fix(
            action="move take() before cache()",
            gain_s=supply.wait_s * supply.repeated_share,
            why="No epoch reads its cache to the end, so TensorFlow discards it each time.",
        )
    if pipeline.python_stage:
        yield from line_fixes(supply, known_cures_only=True)
        fix = "write that stage with TensorFlow ops, or run it in separate processes"
        if not supply.timing.run.framework.runs_user_code_between_epochs:  # only `fit` starts them
            fix += ", as a keras.utils.PyDataset with use_multiprocessing=True does"
        yield Fix(fix, supply.wait_s)
        return
    if pipeline.per_sample_map and (supply.sample_s or MAX_OVERHEAD_S) < MAX_OVERHEAD_S:
        parse = ", parsing with tf.io.parse_example" if pipeline.parses_examples else ""
        yield Fix(
            action=f"call batch() before map(), and have the function take a whole batch{parse}",
            gain_s=supply.wait_s,
            site=pipeline.per_sample_map,
            cause="per-sample-map",
            why="This map is called for each sample, and does little each time.",
        )
    elif pipeline.cacheable and not pipeline.sequential_map and supply.repeated_share:
        yield Fix(
            action=_add_cache(pipeline),
            gain_s=supply.wait_s * supply.repeated_share,
            why="Its maps do the same work again in each epoch.",
        )
    if pipeline.sequential_map and supply.cores > 1:
        yield Fix(
            action="pass num_parallel_calls=tf.data.AUTOTUNE to map",
            gain_s=supply.gain_with_workers_s(supply.cores),
            cause="too-few-workers",
            why="A map stage handles one element at a time.",
        )


def _add_cache(pipeline: Pipeline) -> str:
    data = f"its {size(pipeline.cache_bytes)} do" if pipeline.cache_bytes else "the data does"
    add = f"add cache() after the last map (with a file name if {data} not fit in memory)"
    if not pipeline.shuffled_before_cache:
        return f"{add}, so that later epochs skip the maps"
    if pipeline.shuffled_before_cache == "batches":
        add += ", follow it with unbatch(), shuffle() and batch()"
    else:
        add += " and move shuffle() after it"
    return f"{add}, with a buffer that fits in memory, or every epoch has the first one's order"
