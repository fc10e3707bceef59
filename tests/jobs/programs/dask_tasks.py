import phase
from dask.distributed import Client, Lock


def reduce_chunk(number):
    if number == 5:
        if phase.IS_HUNG:
            Lock("results").acquire()  # CULPRIT
        phase.compute()
    return number


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        lock = Lock("results")
        lock.acquire()
        for number in range(8):
            print("chunk", client.submit(reduce_chunk, number).result(), flush=True)
