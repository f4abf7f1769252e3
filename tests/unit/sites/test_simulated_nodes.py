"""A simulation takes the shape of its nodes from the site."""

from pytest import approx

from tests.simulated.test_simulate import HEADER, ROWS, figures


def test_node_hours_are_of_the_sites_nodes():
    result = figures("--site", "polaris", text=HEADER + ROWS.replace(",w,4,", ",w,8,"))
    assert result["node_seconds"] == approx(2 * result["seconds"])
