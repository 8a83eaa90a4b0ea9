"""The worker process's side of the benchmark protocol: one JSON reply per line of stdin."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice


def get_peak_rss_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def serve_requests(
    step_sizes: Iterator[int], compute_scores: Callable[[], dict[str, float]] = dict
) -> None:
    """`step_sizes` runs one step per item and yields its size. A request is a step count, or `score`."""
    torch = sys.modules.get("torch")  # the onnxruntime worker does not import it
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        if line.strip() == "score":
            print(json.dumps(compute_scores()), flush=True)
            continue
        start_time = time.perf_counter()
        work_count = sum(islice(step_sizes, int(line)))
        if cuda:
            cuda.synchronize()
        seconds = time.perf_counter() - start_time
        peak_resident_bytes = get_peak_rss_bytes(resource.getrusage(resource.RUSAGE_SELF))
        peak_bytes = cuda.max_memory_reserved() if cuda else peak_resident_bytes
        print(json.dumps({"work": work_count, "seconds": seconds, "peak": peak_bytes}), flush=True)
