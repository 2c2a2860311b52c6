"""The readings that `leafscout bench` takes, beside nvidia-smi's."""

import subprocess
import sys
from statistics import fmean

from benchmarks.bench.sensors import Reading, Sensors

SAMPLES = 8
# The two are not read at the same instant.
WATTS_SHARE, CELSIUS = 0.1, 2


def _nvidia_smi() -> list[float]:
    query = ["--id=0", "--query-gpu=power.draw,temperature.gpu", "--format=csv,noheader,nounits"]
    said = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True, check=True).stdout
    return [float(field) for field in said.split(",")]


def main() -> int:
    sensors = Sensors(gpu=True)
    ours: list[Reading] = []
    theirs = []
    for _ in range(SAMPLES):
        theirs.append(_nvidia_smi())
        ours.append(sensors.read())
    watts, celsius = fmean(it.watts or 0 for it in ours), fmean(it.celsius or 0 for it in ours)
    smi_watts, smi_celsius = map(fmean, zip(*theirs, strict=True))
    print(f"bench: {watts:.1f} W, {celsius:.1f} C, {sensors.power_mode()}, throttled: {ours[-1].throttled}")
    print(f"nvidia-smi: {smi_watts:.1f} W, {smi_celsius:.1f} C")
    return int(abs(watts - smi_watts) > WATTS_SHARE * smi_watts or abs(celsius - smi_celsius) > CELSIUS)


if __name__ == "__main__":
    sys.exit(main())
