"""Turning the client libraries' errors into relayd's. Each library's table is beside its connection code."""

import psycopg
from confluent_kafka import KafkaException

from relayd.errors import Fault
from relayd.kafka import clients
from relayd.postgres import connection

SERVER_ERRORS = (psycopg.Error, KafkaException, Fault)  # as opposed to bugs


def fault_of(error: psycopg.Error | KafkaException | Fault) -> Fault:
    if isinstance(error, psycopg.Error):
        return connection.classify(error)
    if isinstance(error, KafkaException):
        return clients.classify(error.args[0])
    return error
