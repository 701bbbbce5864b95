"""Tables beyond the paper, for one run: evidence after each attack, tracing, cost, false accusations and students.

make robustness tracing cost audit demo students survival gro
"""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

import aow
import evaluate
import report
from aowkit import api, console, probe_detection, schemes
from aowkit.cases import Case
from aowkit.evidence import ALPHA, TOP_K, Evidence, QueryFunction, format_p_value
from aowkit.grain import detection
from aowkit.grain.keys import GrainKey
from aowkit.items import History, sort_by_popularity
from aowkit.keys import Key
from aowkit.keystore import WatermarkKey, create_secret
from aowkit.nn.sequences import Sequences, split_leave_one_out
from aowkit.tables import Row
from report import Run, prefix_columns

LIST_LENGTHS = (10, TOP_K)
LICENSEE_COUNT = 20
FIRST_FRESH_SEED = 10**6  # far from the seeds of the keys that experiments embed
AUDIT_KEY_COUNT = 10_000
AUDIT_LEVELS = (0.05, 0.01, 0.001)
GRAIN_AUDIT_FRACTION = 0.1  # a grain key takes longer to test, so the audit creates fewer
GRAIN_AUDIT_QUERIES = 4000
POSITIVE_CONTROL = "guilty control"  # a suspect that does carry the key, to show that the audit can accuse
MAX_CACHED_RANKINGS = 2048

BatchRecommender = Callable[[list[History]], list[list[str]]]


def load_grain_key(case: Case) -> GrainKey:
    key = Key.load(case.get_key_path())
    assert isinstance(key, GrainKey)
    return key


def get_batch_recommender(run: Run, case: Case) -> BatchRecommender:
    return lambda histories: run.load_model(case).recommend(histories, TOP_K)


def check_model(run: Run, case: Case, keys: Sequence[WatermarkKey]) -> list[Row]:
    """For each key, the evidence from lists of each length. The top-10 lists are the heads of the top-100 lists."""
    query_model = api.cache_responses(get_batch_recommender(run, case), TOP_K)
    rows: list[Row] = [{} for _ in keys]
    for k in LIST_LENGTHS:
        for row, evidence in zip(rows, api.check_keys(keys, truncate_responses(query_model, k)), strict=True):
            row |= format_evidence(evidence, k)
    return rows


def truncate_responses(query_model: QueryFunction, k: int) -> QueryFunction:
    return lambda histories: {history: items[:k] for history, items in query_model(histories).items()}


def format_evidence(evidence: Evidence, k: int) -> Row:
    return {
        f"probes@{k}": evidence.probes,
        f"hits@{k}": "" if evidence.hits is None else evidence.hits,
        f"p@{k}": format_p_value(evidence.log10_p_value),
        f"verdict@{k}": evidence.verdict,
    }


def build_robustness_table(run: Run) -> Iterator[Row]:
    """One watermark after every attack, and unmarked models as controls."""
    key = Key.load(run.cases[0].get_key_path())
    for case in console.iter_with_progress(run.cases, f"checking {run.cases[0].labels['scheme']}", "model"):
        attack = case.labels.get("attack") or f"innocent {case.labels['innocent']}"
        row: Row = {"scheme": case.labels["scheme"], "attack": attack}
        row |= prefix_columns("utility", run.measure_utility(case), "R@10", "N@10")
        agreement = evaluate.compute_agreement(run.load_model(case), run.load_model(run.cases[0]), run.dataset)
        row["agreement@10"] = 100 * agreement["agreement@10"]
        if isinstance(key, Key):
            row |= prefix_columns("validity", run.measure_validity(case, key), "R@1", "R@10", "N@10")
        yield row | check_model(run, case, [key])[0]


def create_licensee_keys(key: GrainKey, key_count: int) -> list[GrainKey]:
    """Keys that further licensees of the same model would get."""
    return [replace(key, secret=create_secret(FIRST_FRESH_SEED + index)) for index in range(key_count)]


def build_tracing_table(run: Run) -> Iterator[Row]:
    """Licensee 1's copy leaks: unchanged, distilled, or averaged with licensee 2's."""
    keys = [load_grain_key(run.find_case("attack", "none")), load_grain_key(run.find_case("attack", "average"))]
    keys += create_licensee_keys(keys[0], LICENSEE_COUNT - len(keys))
    for case in run.cases:
        for licensee, row in enumerate(check_model(run, case, keys), 1):
            yield case.labels | {"licensee": licensee} | row


def measure_exposure(run: Run, case: Case, key: Key) -> float:
    """The percentage of real users whose top 10 holds any of the key's targets."""
    service = run.load_model(case)
    histories = split_leave_one_out(Sequences.from_dataset(run.dataset)).test.drop_last_items()
    targets = torch.tensor([service.item_index[probe.target] for probe in key.probes])
    return 100 * torch.isin(service.compute_top_k(histories, 10).cpu(), targets).any(1).double().mean().item()


def build_hits_table(run: Run) -> Iterator[Row]:
    """A 0 or 1 for each user, by whether the test item is in the top 10. `make cost` pools them over seeds."""

    def format_hits(case: Case) -> str:
        is_hit = evaluate.compute_test_ranks(run.load_model(case), run.dataset) <= 10
        return "".join("01"[hit] for hit in is_hit.tolist())

    control, *watermarked_cases = run.cases
    control_hits = format_hits(control)
    for case in watermarked_cases:
        row: Row = case.labels | {"control_hits": control_hits, "marked_hits": format_hits(case)}
        if isinstance(key := Key.load(case.get_key_path()), Key):
            row["control_exposure"] = measure_exposure(run, control, key)
            row["marked_exposure"] = measure_exposure(run, case, key)
        yield row


def compute_probe_p_value(key: Key, responses: list[list[str]]) -> float:
    """From the responses to all of the key's query sets, one set after another."""
    probe_count = len(key.probes)
    set_count = len(responses) // probe_count
    e_values = list(map(probe_detection.compute_e_value, key.probes * set_count, responses))
    e_values_by_set = [e_values[start : start + probe_count] for start in range(0, len(e_values), probe_count)]
    return 10 ** min(probe_detection.compute_log10_p(values, set_count) for values in e_values_by_set)


def audit_probe_scheme(run: Run, scheme: str, key_count: int) -> dict[str, list[float]]:
    """Each suspect's p-value for each fresh key."""
    oracle = run.load_model(run.find_case("suspect", "oracle"))
    counts = oracle.popularity
    popular_items = sort_by_popularity(counts)
    oracle_cases = [case for case in run.cases if case.labels["suspect"].startswith("oracle")]
    rank_after_item = functools.lru_cache(MAX_CACHED_RANKINGS)(lambda item: list(oracle.rank([item])))

    def rank_items(history: list[str]) -> Iterator[str]:
        return iter(rank_after_item(history[0])) if len(history) == 1 else oracle.rank(history)

    p_values = defaultdict(list)
    seeds = range(FIRST_FRESH_SEED, FIRST_FRESH_SEED + key_count)
    for seed in console.iter_with_progress(seeds, f"{scheme} keys", "key"):
        key = aow.generate(rank_items, counts, scheme, seed=seed, oracle=oracle).select_probe_steps()
        query_sets = probe_detection.get_query_sets(key)
        queries = [query for query_set in query_sets for query in query_set]
        probes = key.probes * len(query_sets)
        responses = {case.labels["suspect"]: run.load_model(case).recommend(queries, TOP_K) for case in oracle_cases}
        responses["popularity list"] = [popular_items[:TOP_K]] * len(queries)
        responses["only candidates"] = [list(probe.candidates[:TOP_K]) for probe in probes]
        responses["whole catalogue"] = [popular_items] * len(queries)
        responses[POSITIVE_CONTROL] = [[probe.target] for probe in probes]
        for suspect, lists in responses.items():
            p_values[suspect].append(compute_probe_p_value(key, lists))
    return p_values


def audit_grain(run: Run, key_count: int) -> dict[str, list[float]]:
    """Fresh keys for the control, as further licensees would get. The suspect `grain` is another licensee's copy."""
    licensee_case = run.find_case("suspect", "grain")
    licensee_key = load_grain_key(licensee_case)
    keys = create_licensee_keys(licensee_key, key_count)
    control = run.load_model(run.find_case("suspect", "control"))
    popular_items = sort_by_popularity(control.popularity)
    generator = random.Random(0)
    list_length = min(TOP_K, len(control.items))

    suspects = {case.labels["suspect"]: get_batch_recommender(run, case) for case in run.cases}
    suspects["another licensee"] = suspects.pop("grain")
    suspects["popularity list"] = lambda histories: [popular_items] * len(histories)
    suspects["reversed lists"] = lambda histories: [items[::-1] for items in control.recommend(histories, TOP_K)]
    suspects["random lists"] = lambda histories: [generator.sample(control.items, list_length) for _ in histories]
    p_values = {}
    for name, recommend in suspects.items():
        console.log_message(f"grain keys against {name}")
        results = detection.compute_evidence(keys, api.cache_responses(recommend, TOP_K), ALPHA, 1, GRAIN_AUDIT_QUERIES)
        p_values[name] = [evidence.p_value for evidence in results]
    (evidence,) = api.check_keys([licensee_key], api.cache_responses(suspects["another licensee"], TOP_K))
    return p_values | {POSITIVE_CONTROL: [evidence.p_value]}


def build_audit_table(run: Run) -> Iterator[Row]:
    """How often fresh keys accuse suspects that never saw them. The fraction with p <= a must be at most a."""
    key_count = run.key_count or AUDIT_KEY_COUNT
    results = {scheme: audit_probe_scheme(run, scheme, key_count) for scheme in ("paper", *schemes.SCHEMES)}
    results["grain"] = audit_grain(run, max(1, round(GRAIN_AUDIT_FRACTION * key_count)))
    for scheme, p_values_by_suspect in results.items():
        for suspect, p_values in p_values_by_suspect.items():
            row: Row = {"scheme": scheme, "suspect": suspect, "keys": len(p_values)}
            for level in AUDIT_LEVELS:
                row[f"share_p<={level}"] = f"{sum(p_value <= level for p_value in p_values) / len(p_values):.4f}"
            yield row | {"least_p": f"{min(p_values):.2g}"}


def build_demo_table(run: Run) -> Iterator[Row]:
    """Utility and validity of each model of one pipeline."""
    for case in run.cases:
        utility = prefix_columns("utility", run.measure_utility(case), "R@10", "N@10")
        yield case.labels | utility | prefix_columns("validity", run.measure_validity(case), "R@1", "R@10", "R@100")


def build_students_table(run: Run) -> Iterator[Row]:
    """How much of its victim's recall each distilled student keeps. Each victim's case precedes its student's."""
    for victim, student in zip(run.cases[::2], run.cases[1::2], strict=True):
        victim_recall = run.measure_utility(victim)["R@10"]
        student_recall = run.measure_utility(student)["R@10"]
        percentage = 100 * student_recall / victim_recall if victim_recall else float("nan")
        yield victim.labels | {"victim_R@10": victim_recall, "student_R@10": student_recall, "share": percentage}


REPORTS = {
    "robustness": build_robustness_table,
    "tracing": build_tracing_table,
    "cost": build_hits_table,
    "audit": build_audit_table,
    "demo": build_demo_table,
    "students": build_students_table,
    "gro": build_students_table,
    "survival": report.build_attack_table,
}


def main() -> None:
    report.write_report(__doc__, REPORTS)


if __name__ == "__main__":
    console.run_main(main)
