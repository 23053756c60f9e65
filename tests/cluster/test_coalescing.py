import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_rl.cluster.coalescing import Coalescer


def answers_to(*items):
    """Sends the first item, and lets the others wait for it. Returns the requests, and each item's future."""
    requests, free = [], threading.Event()

    def send(items):
        requests.append(items)
        assert free.wait(60)
        return [10 // item for item in items]

    coalescer, answers = Coalescer(send, requests=1), []
    with ThreadPoolExecutor(len(items)) as threads:
        for item in items:
            answers.append(threads.submit(coalescer, item))
            while not requests or coalescer._waiting.qsize() < len(answers) - 1:
                time.sleep(0.001)
        free.set()
    return requests, answers


def test_items_that_wait_share_a_request_and_each_caller_gets_its_own_result():
    requests, answers = answers_to(1, 2, 3, 5)
    assert requests == [[1], [2, 3, 5]] and [answer.result() for answer in answers] == [10, 5, 3, 2]


def test_every_caller_of_a_request_gets_its_error():
    _, (first, *others) = answers_to(1, 0, 10)
    assert first.result() == 10
    for answer in others:
        with pytest.raises(ZeroDivisionError):
            answer.result()
