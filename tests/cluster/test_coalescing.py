import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.cluster.coalescing import Coalescer


def test_items_that_wait_share_a_request_and_each_caller_gets_its_own_result_or_its_requests_error():
    requests, free = [], threading.Event()

    def send(items):
        requests.append(items)
        assert free.wait(60)
        return [10 // item for item in items]

    coalescer, answers = Coalescer(send, requests=1, items=3), []
    with ThreadPoolExecutor(6) as threads:
        for item in (1, 2, 3, 5, 0, 10):
            answers.append(threads.submit(coalescer, item))
            while not requests or coalescer._waiting.qsize() < len(answers) - 1:
                time.sleep(0.001)
        free.set()
    assert requests == [[1], [2, 3, 5], [0, 10]]
    assert [answer.result() for answer in answers[:4]] == [10, 5, 3, 2]
    for answer in answers[4:]:
        with pytest.raises(ZeroDivisionError):
            answer.result()
