import socket

import phase
from pyspark.sql import SparkSession


def enrich(number):
    if number == 5:
        if phase.IS_HUNG:
            ours, _service = socket.socketpair()
            ours.recv(1)  # CULPRIT
        phase.compute()
    return number


spark = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "true").getOrCreate()
print("sum", spark.sparkContext.parallelize(range(8), 8).map(enrich).sum())
