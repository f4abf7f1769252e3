import pytest

from tests.jobs.harness.jobs import Job


@pytest.fixture
def start_job(tmp_path):
    jobs = []

    def start(**options):
        jobs.append(Job(tmp_path / f"job-{len(jobs)}", **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
