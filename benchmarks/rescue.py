"""Working out the rest of upstream's epoch, for 1e8 simulated documents on 8 ranks."""

import resource
import tempfile
import time
from pathlib import Path

from benchmarks.common import web_lengths
from flexbert.data.order.line import Order
from flexbert.data.order.unseen import UnseenDocuments
from flexbert.data.order.upstream_order import UpstreamRun, used_documents
from flexbert.data.storage.index import LengthIndex, Meta

DOCUMENTS, TOKENS = 100_000_000, 10_000 * 4608 * 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        index, lengths = LengthIndex(Path(folder), Meta(DOCUMENTS, 0, "", "simulated")), web_lengths(DOCUMENTS // 100)
        with index.path.open("wb") as file:
            for _ in range(100):
                lengths.tofile(file)
        samples = int(TOKENS / lengths.clip(max=1024).mean())
        run = UpstreamRun(Order(1024), 0, samples, TOKENS, 8, 96, 576, counts_padding=True)
        started = time.perf_counter()
        used, doubt = used_documents(run, index)
        unseen = UnseenDocuments.write(Path(folder) / "rest", index, run.order.cut, used, {"epoch": 0})
        seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{seconds:.1f} s, {peak / 1e6:.2f} GB at the peak, a file of {unseen.path.stat().st_size / 1e6:.0f} MB")
        print(f"{used.sum():,} documents used, {doubt:,} in doubt")


if __name__ == "__main__":
    main()
