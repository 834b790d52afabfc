import tempfile
import unittest
from pathlib import Path
from unittest import mock

from versus import setup, tuning


class Cache(unittest.TestCase):
    def test_processors_of_one_name_share_settings_only_if_their_features_agree(self):
        bench = setup.Setup("baton", "llama-server", Path(), setup.MODELS["135M"], 1)
        with tempfile.TemporaryDirectory() as folder:
            info, cache = Path(folder, "cpuinfo"), Path(folder, "tuning.json")

            def tuned_on(flags, best):
                info.write_text(f"model name\t: Intel(R) Xeon(R) Processor\nflags\t\t: {flags}\n")
                with (
                    mock.patch.object(setup, "CPU_INFO", info),
                    mock.patch.object(tuning, "tune", return_value={"best": {"weights": best}}),
                ):
                    return tuning.best_settings(cache, bench, "decode-1", setup.PEER)["weights"]

            self.assertEqual(tuned_on("avx512f", best="f16"), "f16")
            self.assertEqual(tuned_on("avx512f avx512_bf16", best="bf16"), "bf16")
            self.assertEqual(tuned_on("avx512f", best="bf16"), "f16")
