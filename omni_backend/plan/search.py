"""Chooses the replicas for a target, and predicts what they serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil
from statistics import mean, median_high

from omni_backend.config.settings import MAX_REPLICAS, PipelineConfig
from omni_backend.errors import StartError
from omni_backend.plan.simulation import Simulation
from omni_backend.plan.times import Times

# Of a large fleet, only a sample of each stage's replicas is simulated: as many as SAMPLE_REQUESTS requests fill.
SAMPLE_REQUESTS = 128
MIN_SAMPLE_REPLICAS = 2
MAX_SAMPLE_REPLICAS = 32
SEARCH_STEPS = 50  # a search has a resolution of 1 / SEARCH_STEPS
ROUNDING = 1e-9  # keeps a floating-point error from rounding up to another replica


@dataclass(frozen=True)
class Forecast:
    replicas: tuple[int, ...]
    rate: float  # requests a second
    mean: float  # the mean latency, in seconds
    p95: float
    kv_bytes: float  # moved for each request


def _summary(simulation: Simulation, latencies: Sequence[float]) -> tuple[float, float, float]:
    """Returns a forecast's `mean`, `p95` and `kv_bytes`."""
    p95 = sorted(latencies)[int(0.95 * len(latencies))]
    return mean(latencies), p95, median_high(simulation.read_sizes or [0])


def _least(low: int, high: int, is_enough: Callable[[int], bool]) -> int:
    """Finds, by bisection, about the least number that is enough. `high` is known to be enough."""
    while high - low > high // SEARCH_STEPS:
        middle = (low + high) // 2
        if is_enough(middle):
            high = middle
        else:
            low = middle + 1
    return high


class Planner:
    """Answers questions about one pipeline by simulating it."""

    def __init__(self, pipeline: PipelineConfig, times: Times) -> None:
        self.pipeline = pipeline
        self.times = times
        self.ranks = [stage.parallel.ranks for stage in pipeline.stages.values()]
        self.capacities: list[float] = []  # for each stage, the requests a second of one replica that is kept full
        self._stages = range(len(self.ranks))
        self._one_of_each = [1] * len(self.ranks)
        self._simulate = cache(self._simulate_arrivals)
        self._sample_sizes: list[int] = []
        for stage, config in enumerate(pipeline.stages.values()):
            # More images than fill a denoising step would only wait.
            tokens_per_request = times.step_tokens if stage > 0 and times.step_tokens else 1
            full_step = ceil(times.stages[stage].max_num_batched_tokens / tokens_per_request)
            simulation = Simulation(pipeline, times, self._one_of_each, timed=[stage])
            capacity, _ = simulation.with_clients(min(config.max_num_seqs, full_step))
            self.capacities.append(capacity)
            filled = int(SAMPLE_REQUESTS / mean(simulation.batch_sizes))
            self._sample_sizes.append(min(max(filled, MIN_SAMPLE_REPLICAS), MAX_SAMPLE_REPLICAS))

    def with_clients(self, clients: int) -> Forecast:
        """Predicts what the pipeline's own `num_replicas` serve to clients that each wait for their answer."""
        replicas = tuple(stage.num_replicas for stage in self.pipeline.stages.values())
        simulation = Simulation(self.pipeline, self.times, replicas, self._stages)
        rate, latencies = simulation.with_clients(clients)
        return Forecast(replicas, rate, *_summary(simulation, latencies))

    def at_rate(self, replicas: Sequence[int], rate: float) -> Forecast:
        """Predicts the latency of random arrivals.

        A large fleet is simulated stage by stage, as a sample with its share of the load. The latencies are added.
        """
        fleet = tuple(replicas)
        sizes = tuple(min(amount, most) for amount, most in zip(fleet, self._sample_sizes, strict=True))
        if sizes == fleet:
            return Forecast(fleet, rate, *self._simulate(fleet, tuple(self._stages), rate))
        summaries = []
        for stage, size in enumerate(sizes):
            sample = (size,) * len(sizes)
            summaries.append(self._simulate(sample, (stage,), rate * size / fleet[stage]))
        means, p95s, kv_bytes = zip(*summaries, strict=True)
        return Forecast(fleet, rate, mean=sum(means), p95=sum(p95s), kv_bytes=kv_bytes[-1])

    def for_rate(self, rate: float, utilization: float, latency: float) -> Forecast:
        """Finds the fewest replicas that stay within `utilization`, and answer 95% of the requests within `latency`."""
        self._check_reachable(latency)
        needs = [rate / (capacity * utilization) for capacity in self.capacities]
        fewest = [max(ceil(need - ROUNDING), 1) for need in needs]

        def scaled(most: int) -> list[int]:
            """Gives `most` replicas to the stage that needs the most, and scales the other stages in proportion."""
            shares = [ceil(need / max(needs) * most - ROUNDING) for need in needs]
            return [max(share, least) for share, least in zip(shares, fewest, strict=True)]

        def is_enough(replicas: Sequence[int]) -> bool:
            return self.at_rate(replicas, rate).p95 <= latency

        if max(fewest) <= MAX_REPLICAS and is_enough(fewest):
            return self.at_rate(fewest, rate)

        # Grow all stages together until the latency is met.
        low = high = max(fewest)
        while high > MAX_REPLICAS or not is_enough(scaled(high)):
            if high >= MAX_REPLICAS:
                raise StartError(f"--rate: needs more than a stage's {MAX_REPLICAS} replicas; plan for a share of it")
            low = high + 1
            high = min(2 * high, MAX_REPLICAS)
        replicas = scaled(_least(low, high, lambda most: is_enough(scaled(most))))

        # Then shrink each stage alone, as far as the latency allows.
        for stage in self._stages:

            def suffices(amount: int, stage: int = stage) -> bool:
                changed = list(replicas)
                changed[stage] = amount
                return is_enough(changed)

            if suffices(fewest[stage]):
                replicas[stage] = fewest[stage]
            else:
                replicas[stage] = _least(fewest[stage], replicas[stage], suffices)
        return self.at_rate(replicas, rate)

    def for_devices(self, devices: int, utilization: float, latency: float) -> Forecast:
        """Shares out the devices, and finds the highest rate that stays within `utilization` and `latency`."""
        free_devices = devices - sum(self.ranks)
        if free_devices < 0:
            raise StartError(f"--devices: one replica of each stage takes {sum(self.ranks)}")
        self._check_reachable(latency)
        replicas = list(self._one_of_each)
        while True:
            capacity, bottleneck = min((replicas[stage] * self.capacities[stage], stage) for stage in self._stages)
            if self.ranks[bottleneck] > free_devices:
                break
            if replicas[bottleneck] == MAX_REPLICAS:
                raise StartError(f"--devices: a stage has at most {MAX_REPLICAS} replicas; plan for a share of them")
            replicas[bottleneck] += 1
            free_devices -= self.ranks[bottleneck]

        def lowered_by(steps: int) -> Forecast:
            return self.at_rate(replicas, capacity * utilization * (1 - steps / SEARCH_STEPS))

        forecast = lowered_by(0)
        if forecast.p95 > latency:
            forecast = lowered_by(_least(1, SEARCH_STEPS - 1, lambda steps: lowered_by(steps).p95 <= latency))
        if forecast.p95 > latency:
            raise StartError(f"--latency: {latency:g} s is not met even at a fiftieth of the load")
        return forecast

    def _simulate_arrivals(
        self, replicas: tuple[int, ...], timed: tuple[int, ...], rate: float
    ) -> tuple[float, float, float]:
        simulation = Simulation(self.pipeline, self.times, replicas, timed)
        return _summary(simulation, simulation.at_rate(rate))

    def _check_reachable(self, latency: float) -> None:
        rate, _ = Simulation(self.pipeline, self.times, self._one_of_each, self._stages).with_clients(1)
        alone = 1 / rate
        if alone > latency:
            raise StartError(f"a request alone takes {alone:.3g} s, and --latency or request_timeout is {latency:g} s")
