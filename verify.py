"""Query a suspect for ranked lists, and report whether it carries a watermark.

    python verify.py --key owner.key --model suspect.pt
    python verify.py --key owner.key --url https://example.com/recommend --header 'Authorization: Bearer ${TOKEN}'
    python verify.py --key owner.key --suspect adapter.py:recommend
    python verify.py --key licensees/*.key --lists transcript.jsonl

Exit codes: 0 watermarked (by any of the keys), 1 not detected, 3 inconclusive, 2 error.
"""

import argparse
import json
import urllib.parse
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from aowkit import api, console, files
from aowkit.client import adapter, endpoint, lists, literals, resumption
from aowkit.client.id_map import IdMap
from aowkit.client.retrying import RetryingClient
from aowkit.client.transcripts import Transcript
from aowkit.console import InputError
from aowkit.evidence import ALPHA, TOP_K, Evidence, QueryFunction, Responses, format_p_value, void_dispute_p_value
from aowkit.items import History, ItemIndex, normalize_response, report_missing_items
from aowkit.keys import Key
from aowkit.keystore import WatermarkKey, hash_json

EXIT_CODES = {"watermarked": 0, "inconclusive": 3, "not-detected": 1}  # with several keys, the first that occurs
LIVE_FLAGS = ("id_map", "last_only", "pause", "retries", "transcript", "resume")
URL_FLAGS = ("method", "body", "path", "header", "timeout")
FINGERPRINT_BYTES = 4  # enough to distinguish suspects, and too few to confirm a guess at a credential in the URL


def load_keys(paths: list[str], commitments: list[str]) -> list[WatermarkKey]:
    keys = [Key.load(path) for path in console.iter_with_progress(paths, "reading keys", "key")]
    published = {commitment.strip().lower() for commitment in commitments}
    for path, key in zip(paths, keys, strict=True):
        if published and key.commitment not in published:
            raise InputError(f"{path} is not the key that was committed to: its hash is {key.commitment}")
    return keys


def open_checkpoint(args: argparse.Namespace, keys: list[WatermarkKey], transcript: Transcript) -> QueryFunction:
    import checkpoints  # only this kind of suspect needs torch
    from aowkit.nn.device import initialize_device

    service = checkpoints.load(args.model, initialize_device(args.device))
    # Only ids are compared: an attacker could scramble the checkpoint's counts to force an error.
    for items in dict.fromkeys(frozenset(key.watermark_items) for key in keys):
        report_missing_items(items, service.item_index, "the key", "the model")

    def query_model(histories: Sequence[History]) -> Responses:
        pending = [history for history in dict.fromkeys(histories) if history not in transcript.responses]
        for history, items in zip(pending, service.recommend(pending, args.top_k), strict=True):
            transcript.add_response(history, items)
        return transcript.responses

    return query_model


def open_live_suspect(args: argparse.Namespace, keys: list[WatermarkKey], transcript: Transcript) -> QueryFunction:
    key_items = ItemIndex(set().union(*(key.known_items for key in keys)))
    id_map = IdMap(args.id_map, key_items) if args.id_map else None
    redactor = None
    if args.url:
        headers = dict(map(endpoint.parse_header, args.header))
        suspect = endpoint.Endpoint(args.url, args.method, args.body, args.path, headers, args.top_k, args.timeout)
        recommend: api.Recommend = suspect
        name = str(suspect.url_parts.hostname)
        redactor = literals.Redactor(suspect.literal_texts, key_items)
        transcript.last_only = args.last_only or suspect.is_last_only
        transcript.request_has_ids = literals.contains_item_ids(suspect.literal_texts, key_items)
    else:
        name = args.suspect
        path, _, function_name = name.rpartition(":")
        recommend = adapter.load_function(path, function_name)
        transcript.last_only = args.last_only
        source_code = Path(path).read_text(errors="replace")
        transcript.request_has_ids = literals.count_item_ids([source_code], key_items) > literals.MAX_INCIDENTAL_IDS
    transcript.id_map = id_map is not None
    request = [args.url, args.suspect, args.body, args.path, args.id_map and files.hash_path(args.id_map)]
    transcript.suspect = hash_json([*request, transcript.last_only])[:FINGERPRINT_BYTES].hex()

    client = RetryingClient(recommend, name, transcript, args.top_k, args.pause, args.retries, id_map, redactor)
    if args.resume:
        to_sent = transcript.to_sent_history
        successors = {
            to_sent(query): to_sent(successor) for query, successor in api.get_successor_queries(keys).items()
        }
        resumption.resume_check(client, args.resume, successors)
    else:
        transcript.create_file(args.transcript)
    return client


def run_check(
    args: argparse.Namespace, keys: list[WatermarkKey], suspect: QueryFunction, transcript: Transcript
) -> list[Evidence]:
    def query_suspect(histories: Sequence[History]) -> Responses:
        sent_histories = {history: transcript.to_sent_history(history) for history in histories}
        responses = suspect(list(sent_histories.values()))
        return {history: responses[sent] for history, sent in sent_histories.items() if sent in responses}

    test_count = 1
    if transcript.max_history:  # each length that could have been chosen counts as a test
        longest_query = max(map(len, api.queries(keys)))
        test_count = longest_query if transcript.max_history < longest_query else 1
    results = api.check_keys(keys, query_suspect, args.alpha, args.max_queries, test_count)
    if transcript.id_map:
        return [void_dispute_p_value(evidence, "Ids were translated by a map") for evidence in results]
    if transcript.request_has_ids:
        return [void_dispute_p_value(evidence, "The request names items") for evidence in results]
    return results


def open_transcript(args: argparse.Namespace) -> Transcript:
    """The responses of --lists, or an empty transcript. Also fills in the arguments that default to its settings."""
    transcript = Transcript.load(args.lists) if args.lists else Transcript()
    transcript.top_k = args.top_k = args.top_k or max(1, transcript.top_k or TOP_K)
    transcript.alpha = args.alpha = args.alpha or min(ALPHA, transcript.alpha or ALPHA)
    transcript.max_history = args.max_history or transcript.max_history
    transcript.responses = {
        history: normalize_response(items, args.top_k) for history, items in transcript.responses.items()
    }
    args.transcript = args.resume or args.transcript or f"transcript-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.jsonl"
    return transcript


def check_suspect(args: argparse.Namespace, keys: list[WatermarkKey], transcript: Transcript) -> list[Evidence]:
    if args.lists:
        return run_check(args, keys, lambda _: transcript.responses, transcript)
    if args.model:
        return run_check(args, keys, open_checkpoint(args, keys, transcript), transcript)
    try:
        return run_check(args, keys, open_live_suspect(args, keys, transcript), transcript)
    except Exception as error:
        if console.is_user_error(error):
            raise
        raise InputError(adapter.describe_error_location(error)) from None
    finally:
        if transcript.close():
            console.log_message(
                f"saved the responses in {args.transcript}; --lists replays them, and --resume continues"
            )


def write_queries(args: argparse.Namespace, keys: list[WatermarkKey], transcript: Transcript) -> None:
    queries = dict.fromkeys(map(transcript.to_sent_history, api.queries(keys, max_queries=args.max_queries)))
    text = "".join(lists.format_line({"history": query}) for query in queries)
    files.write_text(args.write_queries, text, private=True)
    console.log_message(f"wrote {len(queries)} queries to {args.write_queries}; send each once, in order")


def describe_suspect(args: argparse.Namespace) -> str:
    """For an arbiter. Any part of the request but its host may be a credential."""
    if args.url:
        return f"The service at {urllib.parse.urlsplit(args.url).hostname}"
    if args.suspect:
        return "A service that was queried through the owner's own code"
    return "A checkpoint that the owner holds" if args.model else "A file of responses that the owner supplied"


def format_result(key_path: str, evidence: Evidence) -> str:
    p_values = (
        f"p = {format_p_value(evidence.log10_p_value)}, dispute p = {format_p_value(evidence.log10_dispute_p_value)}"
    )
    if evidence.hits is None:
        counts = f"{evidence.probes} queries"
    else:
        counts = f"{evidence.hits} hits of {evidence.probes} probes"
    return f"{key_path}: {evidence.verdict} ({p_values}, {counts}). {evidence.message}"


def build_parser() -> argparse.ArgumentParser:
    parser = console.create_parser(__doc__)
    number = console.create_number_parser
    add = parser.add_argument
    add("--key", nargs="+", action="extend", required=True, help="one key, or one for each licensee or release")
    add_suspect = parser.add_mutually_exclusive_group(required=True).add_argument
    add_suspect("--model", help="a checkpoint")
    add_suspect("--lists", metavar="FILE", help="the suspect's responses, or a transcript")
    add_suspect("--url", help="an endpoint; it may hold the same placeholders as --body")
    add_suspect("--suspect", metavar="FILE.py:NAME", help="your own function from a history to a list of ids")
    add_suspect("--write-queries", metavar="FILE", help="only write the queries, to send in that order")
    add(
        "--top-k",
        type=console.parse_positive_int,
        help="list length, fixed beforehand (default: 100, or a transcript's)",
    )
    add(
        "--max-history",
        type=console.parse_positive_int,
        metavar="N",
        help="send only the latest N items of each history",
    )
    add("--alpha", type=number(float, 1e-300, 0.5), help="significance level (default: 1e-5; a file can only lower it)")
    add("--commitment", nargs="+", action="extend", default=[], metavar="HASH", help="each key's published hash")
    add("--json", action="store_true", help="print one JSON line per key")
    console.add_device_argument(parser)

    add = parser.add_argument_group("with a grain key").add_argument
    add("--max-queries", type=console.parse_positive_int, help="for all keys together (default: all)")
    add("--bundle", type=Path, metavar="DIR", help="write what an arbiter needs; it holds the whole key")

    add = parser.add_argument_group("with --url or --suspect").add_argument
    add("--id-map", metavar="FILE", help="a CSV file of the key's ids and the suspect's")
    add("--last-only", action="store_true", help="the suspect takes one item (default: if the request has only {last})")
    add("--pause", type=number(float, 0, 3600), default=0.1, help="seconds between requests (default: 0.1)")
    add("--retries", type=number(int, 0, 20), default=3, help="for each query (default: 3)")
    add_transcript = parser.add_mutually_exclusive_group().add_argument
    add_transcript("--transcript", metavar="FILE", help="where to save the responses (default: transcript-TIME.jsonl)")
    add_transcript("--resume", metavar="FILE", help="continue an interrupted check from its transcript")

    add = parser.add_argument_group("with --url").add_argument
    add("--method", type=str.upper, choices=["GET", "POST"], help="default: GET if --url holds the history, or POST")
    add("--body", help=f"JSON with {{history}}, {{numbers}}, {{last}} or {{k}} (default: {endpoint.DEFAULT_BODY})")
    add("--path", default="items", help="where the response has its ids, as predictions.0 or *.Id (default: items)")
    add("--header", action="append", default=[], help="'Name: value'; ${VARIABLE} is read from the environment")
    add("--timeout", type=number(float, 0.01, 3600), default=10, help="seconds for each request (default: 10)")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = build_parser()
    args, unknown = parser.parse_known_args()
    if unknown:  # argparse would print them, and a header that lost its quotes holds a credential
        raise InputError(f"{len(unknown)} arguments were not recognized; see --help, and put each --header in quotes")
    if not args.url and not args.suspect:
        console.reject_unused_flags(args, parser, LIVE_FLAGS, "without --url or --suspect")
    if not args.url:
        console.reject_unused_flags(args, parser, URL_FLAGS, "without --url")
    return args


def main() -> int:
    args = parse_arguments()
    keys = load_keys(args.key, args.commitment)
    if args.bundle:
        if len(keys) != 1 or keys[0].scheme != "grain" or args.write_queries:
            raise InputError("--bundle needs a suspect and one grain key")
        from aowkit.client import bundles  # only grain needs numpy

        bundles.check_directory_is_new(args.bundle)
    transcript = open_transcript(args)
    if args.write_queries:
        write_queries(args, keys, transcript)
        return 0
    if args.lists:
        keys = [key.align_to_queries(transcript.responses) for key in keys]
    results = check_suspect(args, keys, transcript)

    if args.bundle:
        bundles.write_bundle(args.bundle, keys[0], transcript, results[0], describe_suspect(args))
        console.log_message(f"wrote {args.bundle}, for an arbiter in confidence: it lets anyone remove this watermark")
    for path, key, evidence in zip(args.key, keys, results, strict=True):
        context = {"commitment": key.commitment, "alpha": args.alpha, "date": f"{datetime.now(UTC):%Y-%m-%d}"}
        print(json.dumps({"key": path} | evidence.as_dict() | context) if args.json else format_result(path, evidence))
    verdicts = {evidence.verdict for evidence in results}
    return next(code for verdict, code in EXIT_CODES.items() if verdict in verdicts)


if __name__ == "__main__":
    console.run_main(main)
