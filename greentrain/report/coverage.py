"""What a run covers when only some of the job's ranks started a Monitor."""

from __future__ import annotations

from msgspec import Struct

from greentrain.core.formatting import plural
from greentrain.ledger.records import Header, JobState


class Coverage(Struct, frozen=True, kw_only=True):
    ranks: int  # of the whole job
    monitored_ranks: int  # their tokens are counted
    covered_ranks: int  # they ran on the measured nodes
    gpus: int
    nodes: int
    wrapper: bool  # the ranks are tasks of `greentrain run`

    @property
    def lacks_tokens(self) -> bool:
        """Whether the tokens are those of fewer ranks than the energy."""
        return self.monitored_ranks < self.covered_ranks

    @property
    def label(self) -> str:
        return f"{self.covered_ranks:,} of {plural(self.ranks, 'task' if self.wrapper else 'rank')}"


def partial_coverage(header: Header, job: JobState | None) -> Coverage | None:
    """None if every rank took part."""
    if job is None or not 0 < job.ranks < header.world_size:
        return None
    return Coverage(
        ranks=header.world_size,
        monitored_ranks=job.ranks,
        covered_ranks=min(job.covered_ranks, header.world_size),
        gpus=job.devices,
        nodes=job.nodes,
        wrapper=header.wrapper,
    )


def describe_coverage(coverage: Coverage) -> str:
    nodes = plural(coverage.nodes, "node")
    hardware = f"{plural(coverage.gpus, 'GPU')} on {nodes}" if coverage.gpus else nodes
    text = f"The energy is that of {hardware}, where {coverage.label} ran."
    if coverage.covered_ranks < coverage.ranks:
        text += " The others were not measured, so the whole job used more."
    if coverage.wrapper:
        return f"{text} Tasks join one run only through a run_dir that all of them see."
    return (
        f"Only {coverage.monitored_ranks:,} of {coverage.ranks:,} ranks started a Monitor, "
        f"and no other's tokens are counted. {text}"
    )
