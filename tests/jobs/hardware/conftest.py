import pytest

from tests.jobs.hardware.remote import Remote, rank


@pytest.fixture
def machine(tmp_path):
    """Builds one of tests.standins.machines."""
    built = []

    def build(builder, *arguments, **options):
        built.append(builder(tmp_path / f"node{len(built)}", *arguments, **options))
        return built[-1]

    yield build
    for sysfs in built:
        sysfs.node.heal()
        sysfs.close()


@pytest.fixture
def start(machine, tmp_path):
    """Opens the hardware of a machine, or of one without any sensor."""
    started = []

    def start(sysfs=None, *ranks, env=(), path=(), constants=(), **given):
        bare = {} if sysfs else {"GREENTRAIN_SYSFS_ROOT": str(tmp_path / "no-sys")}
        started.append(remote := Remote(sysfs, bare | dict(env), path))
        remote.ask("open", given, ranks or [rank()], dict(constants))
        return remote

    yield start
    for remote in started:
        if remote.process.returncode is None:
            remote.kill()
