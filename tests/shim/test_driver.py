"""Entry points, versions, TMA descriptors and clusters, through the driver's interface."""

import pytest

from mulligan_sim.machine import recorded_launches
from tests.harness.tiers import variation


def case(cluster, name, **options):
    result = cluster.run("driver_calls", name, ranks=1, **options)
    assert result.succeeded and result.lines == ["ok"], str(result)
    return result


@pytest.mark.parametrize("name", ["entry_points", "both_forms"])
def test_a_function_is_found_in_the_form_of_the_version_asked_for(cluster, name):
    case(cluster, name)


def test_the_drivers_version_is_the_real_one_and_starts_no_proxy(cluster):
    run = cluster.start("driver_calls", "versions", ranks=1, hold_after="ok")
    run.await_lines("ok")
    ranks = cluster.client.status()["ranks"]
    assert run.wait().lines == ["13020 13020 13020 13000", "ok"] and ranks == []


def test_descriptors_of_ever_new_shapes_take_no_more_memory(cluster):
    case(cluster, "new_shapes")


def test_a_descriptor_is_asked_for_once(cluster):
    run = cluster.start("driver_calls", "old_shapes", ranks=1, hold_after="ok")
    run.await_lines("ok")
    round_trips = run.rank(0)["round_trips"]
    assert run.wait().succeeded and 1000 <= round_trips < 1100


def test_a_descriptor_does_not_wait_for_earlier_work(cluster):
    assert not case(cluster, "shapes_behind_work").named("fault")


def test_a_download_holds_up_no_other_stream(cluster):
    assert not case(cluster, "beside_a_download").named("fault")


def test_clusters_are_checked_at_once_and_replayed_with_their_kernels_settings(cluster):
    assert len(case(cluster, "clusters", faults=["kill:call=4"]).recoveries) == 1
    launches = [each for each in recorded_launches(cluster.job_dir / "simulator") if "empty" in each.kernel]
    replayed = [each for each in launches if each.pid == launches[-1].pid != launches[0].pid]
    assert [(each.attributes[0][8], each.shape[6]) for each in replayed] == [(8, 0), (16, 0), (2, 227 << 10)]


@variation
def test_cudnns_shape_overrides_are_refused_by_name(cluster):
    result = cluster.run("driver_calls", "shape_overrides", ranks=1)
    assert "CUDNN_ATTR_VARIANT_PACK_OVERRIDE_SHAPES" in result.named("stopped")[0]["reason"], str(result)
