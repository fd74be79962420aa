"""Search spaces: a detector's default space, or a custom one from a YAML file."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from detlab.config.files import read_yaml
from detlab.config.resolver import apply_overrides
from detlab.config.schema import TrainConfig
from detlab.errors import UsageError
from detlab.training.preflight import make_paths_absolute
from detlab_detectors.settings import Choice, Range, SearchSpace

Domain = Range | Choice  # the values that one parameter can take
SpaceSource = str | Path | Mapping[str, Any]
LR_RANGE_FACTOR = 3.0
GRID_POINTS_PER_RANGE = 3
SIGNIFICANT_DIGITS = 4  # of a sampled float, so that the printed value is the exact one
SYNTAX_HINT = (
    "Write {low: 0.1, high: 1, log: true} for a range, {choices: [a, b]} to sample, or {grid: [a, b]} to enumerate."
)
UNSEARCHABLE_REASONS = {
    "seed": "that would only select on noise. --confirm retrains the best config on new seeds",
    "metric": "it is the objective that ranks the trials",
    "detector.name": "use `detlab study` to compare detectors",
}
COMMON_DECODING_PARAMETERS: SearchSpace = {
    "score_threshold": Range(0.005, 0.1, log=True),
    "suppression": Choice(("nms", "soft", "soft_linear")),
}


@dataclass(frozen=True)
class GridChoice(Choice):
    """Options that are enumerated, in every combination with those of other grids."""


@dataclass(frozen=True)
class ParameterSpace:
    parameters: SearchSpace  # domains by dotted key
    defaults: dict[str, Any]  # the baseline's values, which may lie outside the domains

    @classmethod
    def from_parameters(cls, parameters: SearchSpace, defaults: Mapping[str, Any]) -> ParameterSpace:
        return cls(parameters, {key: defaults[key] for key in parameters})

    @classmethod
    def from_widened_parameters(cls, parameters: SearchSpace, defaults: Mapping[str, Any]) -> ParameterSpace:
        """Widen each domain to include its default, so that the values between the two are searched too."""
        widened = {key: _widen_domain(domain, defaults[key]) for key, domain in parameters.items()}
        return cls.from_parameters(widened, defaults)

    def as_grid(self) -> ParameterSpace:
        grids: SearchSpace = {key: GridChoice(_get_grid_points(domain)) for key, domain in self.parameters.items()}
        return ParameterSpace(grids, self.defaults)

    @property
    def grids(self) -> dict[str, tuple[Any, ...]]:
        return {key: domain.options for key, domain in self.parameters.items() if isinstance(domain, GridChoice)}

    @property
    def size(self) -> float:
        """The number of distinct trials, including the baseline. It is infinite if any range is continuous."""
        return math.prod(map(_count_values, self.parameters.values())) + (not self.contains(self.defaults))

    def contains(self, params: Mapping[str, Any]) -> bool:
        return all(_contains_value(domain, params[key]) for key, domain in self.parameters.items())

    def iter_boundary_values(self) -> Iterator[dict[str, Any]]:
        """Yield `{key: value}` for both bounds of each range and for every option of each choice."""
        for key, domain in self.parameters.items():
            values = (domain.low, domain.high) if isinstance(domain, Range) else domain.options
            yield from ({key: value} for value in values)

    def describe_parameters(self) -> dict[str, str]:
        return {key: _describe_domain(domain) for key, domain in self.parameters.items()}


def read_search_space(source: SpaceSource, config: TrainConfig, storage: str | Path | None = None) -> SearchSpace:
    """Parse `source`, a YAML file or its content, and validate every bound and option against `config`."""
    content = source if isinstance(source, Mapping) else read_yaml(Path(source))
    try:
        parameters = {key: _parse_domain(key, spec, config, storage) for key, spec in _iter_domain_specs(content)}
        if not parameters:
            raise UsageError(f"There are no parameters to search. {SYNTAX_HINT}")
        if "base_lr" in parameters and (config.lr or "lr" in parameters):
            raise UsageError("base_lr has no effect while lr is set.")
    except UsageError as error:
        raise UsageError(f"{'Search space' if isinstance(source, Mapping) else source}: {error}") from error
    return parameters


def get_training_parameters(config: TrainConfig) -> SearchSpace:
    """Return the detector's default search space and a range around the learning rate, by dotted key."""
    lr_range = Range(config.peak_lr / LR_RANGE_FACTOR, config.peak_lr * LR_RANGE_FACTOR, log=True)
    return _add_detector_prefix(config.detector_class.search) | {"lr": lr_range}


def get_decoding_parameters(config: TrainConfig) -> SearchSpace:
    """Return the default space of a decoding search, by dotted key."""
    return _add_detector_prefix(COMMON_DECODING_PARAMETERS | config.detector_class.decoding_search)


def is_integer_range(domain: Range) -> bool:
    return isinstance(domain.low, int) and isinstance(domain.high, int)


def round_to_range(domain: Range, value: float) -> float:
    """Round `value` within `domain`: to an integer, or to `SIGNIFICANT_DIGITS` beyond those common to both bounds."""
    if is_integer_range(domain):
        return round(value)
    common_digits = max(0, int(math.log10(max(abs(domain.low), abs(domain.high)) / (domain.high - domain.low))))
    return min(max(float(f"{value:.{SIGNIFICANT_DIGITS + common_digits}g}"), domain.low), domain.high)


def _add_detector_prefix(parameters: SearchSpace) -> SearchSpace:
    return {f"detector.{key}": domain for key, domain in parameters.items()}


def _widen_domain(domain: Domain, default: Any) -> Domain:
    if _contains_value(domain, default) or default is None:
        return domain
    if isinstance(domain, Choice):
        return Choice((*domain.options, default))
    return Range(min(domain.low, default), max(domain.high, default), domain.log and default > 0)


def _contains_value(domain: Domain, value: Any) -> bool:
    if isinstance(domain, Choice):
        return value in domain.options
    return isinstance(value, int | float) and domain.low <= value <= domain.high


def _count_values(domain: Domain) -> float:
    if isinstance(domain, Choice):
        return len(domain.options)
    return domain.high - domain.low + 1 if is_integer_range(domain) else math.inf


def _get_grid_points(domain: Domain) -> tuple[Any, ...]:
    if isinstance(domain, Choice):
        return domain.options
    arguments = domain.low, domain.high, GRID_POINTS_PER_RANGE
    points = np.geomspace(*arguments) if domain.log else np.linspace(*arguments)
    return tuple(dict.fromkeys(round_to_range(domain, point) for point in points.tolist()))


def _describe_domain(domain: Domain) -> str:
    """Format `domain`. The text is stored in `run.json` and compared on resume, so it must not change."""
    if isinstance(domain, Range):
        return f"{domain.low:g} to {domain.high:g}{' (log)' if domain.log else ''}"
    return f"{'each' if isinstance(domain, GridChoice) else 'one'} of {', '.join(map(str, domain.options))}"


class _RangeSpec(BaseModel, extra="forbid"):
    low: Any
    high: Any
    log: bool = False


def _iter_domain_specs(content: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a space file's `content` with its unparsed domain."""
    for key, value in content.items():
        if key in ("detector", "augment", "test") and isinstance(value, Mapping):
            yield from ((f"{key}.{subkey}", spec) for subkey, spec in value.items())
        else:
            yield str(key), value


def _parse_domain(key: str, spec: Any, config: TrainConfig, storage: str | Path | None) -> Domain:
    def coerce_value(value: Any) -> Any:
        """Convert `value` to the type of `key`: YAML parses 1e-4 as a string, and a weight of 1 as an integer."""
        if isinstance(value, Mapping):
            raise UsageError(f"{key}: {value} is a mapping, not a value. {SYNTAX_HINT}")
        return make_paths_absolute(apply_overrides(config, {key: value}), storage).to_flat_dict()[key]

    if key in UNSEARCHABLE_REASONS:
        raise UsageError(f"{key} cannot be searched: {UNSEARCHABLE_REASONS[key]}.")
    match spec:
        case {"choices": [*options], **extra} | {"grid": [*options], **extra} if options and not extra:
            values = [coerce_value(option) for option in options]
            distinct_values = tuple(value for index, value in enumerate(values) if value not in values[:index])
            return GridChoice(distinct_values) if "grid" in spec else Choice(distinct_values)
    try:
        bounds = _RangeSpec.model_validate(spec)
    except ValidationError:
        raise UsageError(f"Cannot parse `{key}: {spec}`. {SYNTAX_HINT}") from None
    low, high = coerce_value(bounds.low), coerce_value(bounds.high)
    if not {type(low), type(high)} <= {int, float}:
        raise UsageError(f"{key} is not a numeric scalar, so it cannot have a range. Use `choices` or `grid`.")
    if low >= high or (bounds.log and low <= 0):
        raise UsageError(f"{key}: low ({low}) must be below high ({high}), and above 0 on a log scale.")
    return Range(low, high, bounds.log)
