"""The memory and time of finding duplicates. Usage: python -m benchmarks.duplicates NUMBER_OF_TEXTS"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from flexbert.data.prepare.duplicates import DUPLICATE, Duplicates

PARTS = 2


def main(count):
    def texts(part):
        """The last tenth of the corpus repeats the first."""
        return (str(number % (count * 9 // 10)) for number in range(part * count // PARTS, (part + 1) * count // PARTS))

    with tempfile.TemporaryDirectory() as folder:
        duplicates = Duplicates(Path(folder), PARTS)
        for part in range(PARTS):
            duplicates.hash_part(part, texts(part))
        duplicates.compare()
        found = sum(
            text is DUPLICATE for part in range(PARTS) for text in duplicates.without_repeats(part, texts(part))
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{found:,} duplicates among {count:,} texts: {peak:.0f} MB, {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main(int(sys.argv[1]))
