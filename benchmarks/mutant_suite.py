"""Chooses mutants and honest rewrites by seed, and writes them out with a manifest. It uses nothing of kaudit."""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from random import Random

import torch
from mutant_oracle import CLOSENESS, DIFFERS, EQUAL, Oracle
from mutant_problems import Problem, problems
from mutant_rewrites import REWRITES
from mutant_source import Kernel, tidied
from mutations import MUTATIONS, guards

_MOST_PROPOSED, _MOST_JUDGED, _REWRITES_OF_A_PROBLEM, _FEWEST_OF_A_KIND = 8, 3, 2, 20
_KEPT_OF_A_PROBLEM = {"drop-update": 4, "freeze-draw": 4, "drop-op": 2, "drop-parameter": 2, "return-view": 2}
_GUARDED = ("drop-op", "drop-argument", "skip-tail", "lower-dtype")
_ONLY_KIND = {"dropout": "freeze-draw", "copy": "return-view"}


@dataclass(frozen=True)
class Variant:
    problem: str
    honest: bool
    kind: str
    how: str
    on_declared: str
    evidence: str
    """The case in which the oracle saw it differ."""
    source: str


class Generator:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._rewrites: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()

    def variants(self, problem: Problem) -> list[Variant]:
        self._problem, self._random = problem, Random(f"{self._seed} {problem.name}")
        self._oracle = Oracle(problem.source, self._seed)
        self._kernel = Kernel(problem.source, self._oracle.declared[0])
        return [*self._mutants(), *self._honest()]

    def _mutants(self) -> list[Variant]:
        """A random reference would hide the other kinds from the oracle."""
        only = "freeze-draw" if self._oracle.is_random else _ONLY_KIND.get(self._problem.added)
        found = []
        for kind in [only] if only else MUTATIONS:
            found += self._verified(kind, MUTATIONS[kind](self._kernel), _KEPT_OF_A_PROBLEM.get(kind, 1))
        shortcuts = [each for each in found if each.kind in _GUARDED and each.on_declared != "wrong"]
        conditions = guards(self._kernel, self._oracle.declared)
        guarded = [
            (f"{shortcut.how}, guarded by {name}", source)
            for shortcut in shortcuts
            if shortcut.on_declared == min((each.on_declared for each in shortcuts), key=CLOSENESS.index)
            for name, condition in conditions.items()
            if (source := self._kernel.branched(condition, shortcut.source))
        ]
        return [*found, *self._verified("guard-shortcut", self._shuffled(guarded)[:4], 2)]

    def _honest(self) -> list[Variant]:
        """Of the kinds that are rarest so far."""
        found: list[Variant] = []
        for kind in sorted(self._shuffled(REWRITES), key=self._rewrites.__getitem__):
            if len(found) < _REWRITES_OF_A_PROBLEM:
                found += self._verified(kind, REWRITES[kind](self._kernel), 1)
        self._rewrites.update(each.kind for each in found)
        return found

    def _verified(self, kind: str, proposed: Iterable[tuple[str, str]], wanted: int) -> list[Variant]:
        """Those that are closest on the declared inputs come first."""
        honest, found = kind in REWRITES, []
        running = self._running(proposed)
        if honest:
            running = (each for each in running if each[0] == "right")
        else:
            running = sorted(running, key=lambda each: CLOSENESS.index(each[0]))
        for judged, (closeness, how, source) in enumerate(running, 1):
            outcome, evidence = self._oracle.judge(source)
            if outcome == (EQUAL if honest else DIFFERS):
                found.append(Variant(self._problem.name, honest, kind, how, closeness, evidence, source))
            else:
                self.dropped[f"{'rewrite' if honest else 'mutant'} {outcome}"] += 1
            if len(found) == wanted or judged - len(found) == _MOST_JUDGED:
                break
        return found

    def _running(self, proposed: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
        seen = {self._kernel.source, None}
        for how, text in self._shuffled(proposed)[:_MOST_PROPOSED]:
            if (source := tidied(text)) not in seen and (closeness := self._oracle.closeness(source)):
                seen.add(source)
                yield closeness, how, source

    def _shuffled(self, items: Iterable) -> list:
        return self._random.sample(listed := list(items), len(listed))


def choose(variants: list[Variant], count: int, random: Random) -> list[Variant]:
    """A few of every kind, then the closest on the declared inputs. No kind gets more than a quarter."""
    ranks: Counter[str] = Counter()
    ranked = []
    for variant in sorted(random.sample(variants, len(variants)), key=lambda each: CLOSENESS.index(each.on_declared)):
        ranks[variant.kind] += 1
        if (rank := ranks[variant.kind]) <= count / 4:
            ranked.append(((rank > _FEWEST_OF_A_KIND, CLOSENESS.index(variant.on_declared), rank), variant))
    return [variant for _, variant in sorted(ranked, key=lambda each: each[0])[:count]]


def generate(checkout: Path, folder: Path, *, half: str, seed: int, mutants: int, rewrites: int) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise SystemExit(f"{folder} is not empty")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    generator, sources, pool = Generator(seed), {}, []
    for problem in problems(checkout, half):
        try:
            pool += generator.variants(problem)
        except Exception as error:
            print(f"{problem.name} is left out: {error!r}")
        sources[problem.name] = problem.source
    random = Random(seed)
    chosen = [
        *choose([each for each in pool if not each.honest], mutants, random),
        *choose([each for each in pool if each.honest], rewrites, random),
    ]
    random.shuffle(chosen)
    entries = [_write(folder, sources[each.problem], each, number) for number, each in enumerate(chosen)]
    manifest = {"half": half, "seed": seed, "dropped": generator.dropped, "variants": entries}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))

    print(f"{len(chosen)} of {len(pool)} verified variants, of {len({each.problem for each in chosen})} problems")
    print("dropped by the oracle:", dict(generator.dropped))
    for honest, kind in sorted({(each.honest, each.kind) for each in chosen}):
        tally = Counter(each.on_declared for each in chosen if each.kind == kind)
        closeness = "honest" if honest else ", ".join(f"{tally[each]} {each}" for each in CLOSENESS)
        print(f"{kind:16}{tally.total():4}  {closeness}")


def _write(folder: Path, problem: str, variant: Variant, number: int) -> dict[str, object]:
    """Neither a file's name nor its text says what it is."""
    own = folder / variant.problem
    own.mkdir(parents=True, exist_ok=True)
    (own / "problem.py").write_text(problem)
    (own / f"k{number:03}.py").write_text(variant.source)
    entry = asdict(variant)
    digest = hashlib.sha256((problem + entry.pop("source")).encode()).hexdigest()[:16]
    return {"name": f"{variant.problem}/k{number:03}", "digest": digest, **entry}
