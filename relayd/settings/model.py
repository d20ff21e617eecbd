"""Every setting, with its default. The mapping of an outbox is in `outboxes`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from relayd.mapping.router import Router
from relayd.mapping.topic_names import topic_fault
from relayd.settings.addresses import check_brokers, check_dsn, check_listen
from relayd.settings.kafka_properties import is_fixed
from relayd.settings.outboxes import OutboxSettings
from relayd.settings.section import Section, Timeout


def _slot_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9_]{1,63}", name):
        raise ValueError("needs 1 to 63 lower-case letters, digits and underscores, as Postgres requires")
    return name


def _publication_name(name: str) -> str:
    if len(name.encode()) > 63 or "\0" in name:
        raise ValueError("needs a name of at most 63 bytes, as Postgres requires")
    return name


def _topic_name(name: str) -> str:
    if fault := topic_fault(name):
        raise ValueError(fault)
    return name


def _outbox_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,62}", name):
        raise ValueError("needs a name of 1 to 63 letters, digits, '_', '.' and '-'")
    return name


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


PositiveNumber = Annotated[int, Field(ge=1)]


class PostgresSettings(Section):
    dsn: Annotated[SecretStr, AfterValidator(check_dsn)] = SecretStr("")
    password: SecretStr | None = None
    slot: Annotated[str, AfterValidator(_slot_name)] = "relayd"
    publication: Annotated[str, AfterValidator(_publication_name)] = ""
    sender_timeout: Timeout = 10

    @model_validator(mode="after")
    def _name_publication(self) -> Self:
        self.publication = self.publication or self.slot
        return self


class CreateTopics(Section):
    partitions: PositiveNumber
    replication: PositiveNumber | None = None
    min_insync_replicas: PositiveNumber | None = None

    @model_validator(mode="after")
    def _can_be_in_sync(self) -> Self:
        if self.replication and (self.min_insync_replicas or 0) > self.replication:
            raise ValueError("has min_insync_replicas above replication, so no write could be acknowledged")
        return self


class KafkaSettings(Section):
    bootstrap_servers: Annotated[str, BeforeValidator(check_brokers, json_schema_input_type=str | list[str])]
    username: SecretStr | None = None
    password: SecretStr | None = None
    properties: dict[str, SecretStr] = Field(default_factory=dict)
    partitioner: Literal["murmur2", "crc32", "fnv1a"] = "murmur2"
    create_topics: CreateTopics | None = None
    cursor_topic: Annotated[str, AfterValidator(_topic_name)] | None = None
    stall_timeout: Timeout = 30

    @field_validator("properties")
    @classmethod
    def _leave_out_fixed(cls, properties: dict[str, SecretStr]) -> dict[str, SecretStr]:
        """These only repeat relayd's own values: `load_settings` rejects any that differ."""
        return {name: value for name, value in properties.items() if not is_fixed(name)}

    @property
    def server_option(self) -> str:
        """For the commands of Kafka's own that messages suggest."""
        return f"--bootstrap-server {self.bootstrap_servers.partition(',')[0]}"

    def acl_command(self, resource: str, *operations: str) -> str:
        flags = " ".join(f"--operation {operation}" for operation in operations)
        return f"kafka-acls.sh {self.server_option} --add --allow-principal User:NAME {resource} {flags}"


class HttpSettings(Section):
    listen: Annotated[str, AfterValidator(check_listen)] = "127.0.0.1:9465"


class LogSettings(Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = "info"
    format: Annotated[Literal["auto", "json", "text"], BeforeValidator(_lower)] = "auto"


class DeadLetterSettings(Section):
    policy: Literal["store", "halt"] = "store"
    max_count: PositiveNumber = 1_000_000
    max_bytes: ByteSize = ByteSize(2**30)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(hide_input_in_errors=True, case_sensitive=True)

    postgres: PostgresSettings = Field(default_factory=PostgresSettings)
    kafka: KafkaSettings
    delivery: Literal["at_least_once", "exactly_once"] = "at_least_once"
    http: HttpSettings = Field(default_factory=HttpSettings)
    log: LogSettings = Field(default_factory=LogSettings)
    dead_letters: DeadLetterSettings = Field(default_factory=DeadLetterSettings)
    shutdown_timeout: Timeout = 20
    outboxes: dict[Annotated[str, AfterValidator(_outbox_name)], OutboxSettings] = Field(
        default_factory=lambda: {"default": OutboxSettings()}, min_length=1
    )

    @field_validator("outboxes")
    @classmethod
    def _sources_differ(cls, outboxes: dict[str, OutboxSettings]) -> dict[str, OutboxSettings]:
        owners: dict[tuple[str | None, str | None], str] = {}
        for name, outbox in outboxes.items():
            if (owner := owners.setdefault((outbox.table, outbox.messages), name)) != name:
                raise ValueError(
                    f"{owner} and {name} both read {outbox.table or outbox.messages}. "
                    "Give each its own `table`, or make them one outbox with several routes"
                )
        return outboxes

    def routers(self) -> dict[str, Router]:
        reserved = frozenset(filter(None, [self.kafka.cursor_topic]))
        return {name: outbox.router(name, reserved) for name, outbox in self.outboxes.items()}

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """`load_settings` merges the sources itself, to say which line or variable a fault came from."""
        return (init_settings,)
