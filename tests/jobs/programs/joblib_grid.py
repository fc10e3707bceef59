import fcntl

import phase
from joblib import Parallel, delayed


def fit(number):
    if number == 5:
        if phase.IS_HUNG:
            with open("cache.lock") as cache:
                fcntl.flock(cache, fcntl.LOCK_EX)  # CULPRIT
        phase.compute()


with open("cache.lock", "w") as held:
    fcntl.flock(held, fcntl.LOCK_EX)
    Parallel(n_jobs=3, verbose=10)(delayed(fit)(number) for number in range(10))
