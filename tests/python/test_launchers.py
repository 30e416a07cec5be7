"""One job in several processes, from the wheel and through this Python's PyTorch."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# Everything runs in a network of its own, in which further ones can be made.
PRIVATE = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-ec"]
TORCHRUN = f"{shlex.quote(sys.executable)} -m torch.distributed.run"
TWO_HOSTS = """
mount -t tmpfs none /run
ip netns add first; ip netns add second
ip link add name near netns first type veth peer name far netns second
ip -n first address add 10.0.0.1/24 dev near; ip -n second address add 10.0.0.2/24 dev far
for link in 'first near' 'first lo' 'second far' 'second lo'; do set -- $link; ip -n $1 link set $2 up; done
"""


@pytest.fixture
def run_privately(model, images):
    if subprocess.run([*PRIVATE, "ip link set lo up"], capture_output=True).returncode != 0:
        pytest.skip("a private network needs unshare and ip")
    np.save("data.npy", images)
    job = shlex.join(["-m", "octile", "quantize", str(model), "--data", "data.npy", "--device", "cpu", "-o"])

    def run(script):
        variables = os.environ | {"OCTILE_LAUNCHER": "auto"}
        done = subprocess.run([*PRIVATE, script.format(job=job)], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def check_against_one_process(run_privately, printed):
    alone = run_privately(f"{shlex.quote(sys.executable)} {{job}} one.onnx")
    assert "2 processes share this job, through torch.distributed" in printed
    half, whole = (int(re.search(r"Calibrating: \d+/(\d+)", text)[1]) for text in (printed, alone))
    assert half == (whole + 1) // 2
    for kind in ("onnx", "plan.json", "stats"):
        assert Path(f"two.{kind}").read_bytes() == Path(f"one.{kind}").read_bytes()


def test_torchrun_halves_the_calibration_and_writes_the_bytes_of_one_process(run_privately):
    printed = run_privately(
        f"ip link set lo up; {TORCHRUN} --nproc-per-node 2 --master-addr 127.0.0.1 {{job}} two.onnx"
    )
    check_against_one_process(run_privately, printed)


def test_so_do_two_hosts(run_privately):
    node = f"{TORCHRUN} --nnodes 2 --master-addr 10.0.0.1 --node-rank"
    script = f"ip netns exec second {node} 1 {{job}} two.onnx & ip netns exec first {node} 0 {{job}} two.onnx; wait $!"
    check_against_one_process(run_privately, run_privately(TWO_HOSTS + script))
