"""Programs on other people's libraries, under kills: make test-libraries"""

import importlib.util

import pytest

from tests.harness.support import ROOT, Machine, stop_in_both_ways

pytestmark = pytest.mark.campaign
NEEDED = {
    "sft": "trl",
    "sft_in_4_bits": "bitsandbytes",
    "dpo": "trl",
    "sentences": "sentence_transformers",
    "diffusion": "diffusers",
    "linear_in_4_bits": "bitsandbytes",
    "timm_loader": "timm",
}


@pytest.mark.parametrize("program", NEEDED)
def test_it_ends_as_an_unbroken_run_does(tmp_path, program):
    if not importlib.util.find_spec(NEEDED[program]):
        pytest.skip("make test-libraries installs it")
    script, flags = ROOT / "tests/programs/libraries.py", ["--program", program]
    straight, broken = (Machine(tmp_path / name, script, flags) for name in ("straight", "broken"))
    for machine in (straight, broken):
        machine.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_TF": "0"}
    expected, said = straight.run(), stop_in_both_ways(broken)
    assert said.rpartition("ended with")[2].split()[0] == expected.rpartition("ended with")[2].split()[0]
    assert broken.result()["exact"] and broken.result()["resumes"]["checked"] == 2, said
