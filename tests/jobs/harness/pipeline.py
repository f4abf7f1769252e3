"""Starts jobs of `pipeline_rank.py`, whose time and energy a busy machine cannot change."""

STEP_SECONDS = 0.5


def start_pipeline(start_job, gpus, work, steps, spins=False, rank_0_env=None, **settings):
    """Two stages on each node."""
    nodes = {
        str(rank): {"GREENTRAIN_NODE_NAME": f"n{rank // 2}", "CUDA_VISIBLE_DEVICES": uuid}
        for rank, uuid in enumerate(gpus.uuids)
    }
    nodes["0"] |= rank_0_env or {}
    return start_job(
        ranks=len(work),
        steps=steps,
        step_seconds=STEP_SECONDS,
        gpus=gpus,
        rank_env=nodes,
        program=("tests.jobs.programs.pipeline_rank", {"work": work, "spins": spins}),
        **{"total_steps": steps, "scope": "gpu", **settings},
    )


def drawn(results):
    """The joules that the GPUs really drew in all steps, and the seconds that those took."""
    steps = results[-1]["steps"]
    return sum(s["watts"] * s["seconds"] for s in steps), sum(s["seconds"] for s in steps)
