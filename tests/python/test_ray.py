import os
import subprocess
import sys

import pytest

import sparsesync
from helpers import (
    ROOT,
    bits_of,
    load_bits,
    make_weights,
    run,
    run_python,
    save,
    trained,
    wait_until,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_the_example_keeps_its_rollout_actors_equal_to_the_trainer(ray_address):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/ray/actors.py", "--workers", "2", "--steps", "2"],
        env=os.environ | {"RAY_ADDRESS": ray_address},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    sizes = [int(line.split()[2]) for line in done.stdout.splitlines() if "2 workers equal" in line]
    assert len(sizes) == 3
    assert sizes[2] < sizes[0] / 20


def test_a_stream_outlives_the_job_that_published_it(tmp_path, ray_address, start):
    environment = os.environ | {"RAY_ADDRESS": ray_address}
    weights, mirror = make_weights(), tmp_path / "mirror"
    run("publish", "ray://jobs", save(tmp_path / "0.safetensors", weights), env=environment)
    follower = start(
        "pull", "ray://jobs", mirror, "--follow", env=environment, stdout=subprocess.PIPE
    )
    assert follower.stdout.readline().startswith("version 0")
    sparsesync.Publisher("ray://jobs", resume=True).publish(weights := trained(weights))
    wait_until(lambda: load_bits(mirror) == bits_of(weights))
    follower.terminate()
    assert follower.wait(60) == 0


def test_ray_can_be_shut_down_right_after_a_wait(ray_address):
    code = """
import sys, time, numpy, ray, sparsesync
ray.init(sys.argv[1])
sparsesync.Publisher("ray://brief").publish(weights := {"w": numpy.ones(3)})
subscriber = sparsesync.Subscriber("ray://brief", weights)
subscriber.sync()
subscriber.sync(wait=0.2)
ray.shutdown()
time.sleep(1.5)
print("alive")
"""
    assert run_python(code, ray_address).stdout == "alive\n"


def test_a_lost_actor_is_an_error_and_a_new_publisher_can_start(ray_address):
    import ray

    live = make_weights(1)
    publisher = sparsesync.Publisher("ray://lost")
    subscriber = sparsesync.Subscriber("ray://lost", live)
    publisher.publish(make_weights())
    subscriber.sync()
    actor = ray.get_actor("lost", namespace="sparsesync")
    ray.kill(actor)
    wait_until(
        lambda: (
            not ray.util.list_named_actors(True).count({"name": "lost", "namespace": "sparsesync"})
        )
    )
    with pytest.raises(sparsesync.Error, match="new publisher"):
        publisher.publish(make_weights(2))
    sparsesync.Publisher("ray://lost").publish(make_weights(3))
    subscriber.sync()
    assert bits_of(live) == bits_of(make_weights(3))


def test_a_cluster_address_is_not_taken_for_a_name():
    with pytest.raises(ValueError, match="not a cluster's address"):
        sparsesync.open_store("ray://head:10001")
