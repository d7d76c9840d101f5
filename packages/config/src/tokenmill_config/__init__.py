"""Every tokenmill setting, declared once."""

from tokenmill_config.canonical import digest
from tokenmill_config.declare import metric_labels, replace
from tokenmill_config.errors import ConfigError
from tokenmill_config.flat import with_settings
from tokenmill_config.folders import cache_dir
from tokenmill_config.ranges import InclusiveRange
from tokenmill_config.serialize import from_json, to_json
from tokenmill_config.settings import (
    CacheConfig,
    Config,
    DeviceConfig,
    FleetConfig,
    FrontendConfig,
    HttpConfig,
    LogConfig,
    LoraConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
)

__all__ = [
    "CacheConfig",
    "Config",
    "ConfigError",
    "DeviceConfig",
    "FleetConfig",
    "FrontendConfig",
    "HttpConfig",
    "InclusiveRange",
    "LogConfig",
    "LoraConfig",
    "ModelConfig",
    "ParallelConfig",
    "SchedulerConfig",
    "SpeculativeConfig",
    "cache_dir",
    "digest",
    "from_json",
    "metric_labels",
    "replace",
    "to_json",
    "with_settings",
]
