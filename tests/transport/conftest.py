import pytest
from peers import Job, Peer


@pytest.fixture
def start_job(isolated):
    jobs = []

    def start(*args, **variables):
        jobs.append(Job(*args, **variables))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        job.process.wait()


@pytest.fixture
def connect(isolated):
    peers = []

    def start(*args, **address):
        peers.append(Peer(*args, **address))
        return peers[-1]

    yield start
    for peer in peers:
        peer.socket.close()
