"""Four ranks that all see the same four GPUs give one total, close to the truth."""

import pytest

from tests.jobs.harness.jobs import busy_gpus, true_joules

CASES = {
    ("nvidia", "counter"): 0.005,
    ("amd", "counter"): 0.005,
    ("nvidia", "integrated"): 0.02,
    ("amd", "integrated"): 0.02,
}


def test_each_gpu_is_counted_once(tmp_path, start_job):
    # The jobs mostly sleep, so they run side by side. Each GPU idles at the start and the end,
    # so that it matters little how long a busy machine takes over those.
    jobs = {}
    for vendor, method in CASES:
        gpus = busy_gpus(tmp_path / vendor / method, 4, vendor=vendor, counter=method == "counter")
        for index in range(4):
            gpus.set_load(index, 60)
        visible = "CUDA_VISIBLE_DEVICES" if vendor == "nvidia" else "ROCR_VISIBLE_DEVICES"
        job = start_job(
            ranks=4,
            step_seconds=0.1,
            gpus=gpus,
            rank_env={rank: {visible: "0,1,2,3"} for rank in range(4)},
            run_dir=str(tmp_path / vendor / method / "run"),
        )
        jobs[vendor, method] = job, gpus
    for job, _ in jobs.values():
        job.wait_for_step(1)
    last_steps = {}
    for case, (job, gpus) in jobs.items():
        last_steps[case] = job.steps + 200
        for index in range(4):
            gpus.set_bursts(index, 80, 290, 1.7 + 0.3 * index)
    for case, (job, gpus) in jobs.items():
        job.wait_for_step(last_steps[case])
        for index in range(4):
            gpus.set_load(index, 60)

    for (vendor, method), (job, gpus) in jobs.items():
        truth = true_joules(job.finish())
        report = job.report()
        assert report["energy"]["gpu_joules"] == pytest.approx(truth, rel=CASES[vendor, method])
        assert [device["method"] for device in report["devices"]] == [method] * 4
        assert len({device["uuid"] for device in report["devices"]}) == len(gpus.uuids)
        assert report["tokens"] == 4 * 100 * report["steps"]
        assert report["actions"] == []
