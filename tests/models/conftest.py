import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

# Models are downloaded from the Hub, and nothing else may leave this host.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
}
