"""What an arbiter needs: a report in plain words, the responses, and the grain key."""

import math
import os
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from aowkit import __version__, api, files
from aowkit.client.transcripts import Transcript
from aowkit.console import InputError
from aowkit.evidence import DISPUTE_ALPHA, Evidence, format_p_value
from aowkit.keystore import WatermarkKey

ESTABLISHED = "The recorded lists depend on the owner's secret pattern, to the standard of {standard:g}."
NOT_ESTABLISHED = "This record does not show, to the standard of {standard:g}, that the lists depend on the secret."
REPORT = """\
# Watermark check: {headline}

{explanation}

**This directory is for the arbiter, in confidence.** It holds the whole key. Whoever sees it can remove the watermark
from this release of the model, and can recognize its queries.

| | |
|---|---|
| The suspect | {suspect} |
| The chance of this result by accident, if the owner queried and recorded honestly (`p_value`) | At most {p_value} |
| The same, allowing for the owner's choices (`dispute_p_value`) | At most {dispute_p_value} |
| The standard | {standard:g}, because an owner could have tried many secrets |
| The queries | {query_count:,} generated histories, for up to {top_k} items each. {answered_count:,} were answered |
| When | {period} |
| The key's hash | `{commitment}` |
| SHA-256 of transcript.jsonl | `{transcript_hash}` |
| Written by | AOW {version}, on {today} |

## How it works

The owner added a faint pattern, drawn at random from a secret, to a recommendation model. A model that never met the
pattern cannot follow it except by accident, however it was built. The chances above are those of that accident.

## What a finding proves, and what it does not

- A finding proves that the suspect's lists depend on the owner's secret.
- It does not say how. The suspect may have copied the model, learned from its responses, learned from the clicks of
  users whom it served, or had help from someone who saw the key.
- It does not show who trained the model, or whether its use was permitted.
- The lack of a finding does not clear a suspect, because some attacks remove the pattern.
- The responses here are the owner's own record, and the suspect did not sign them. Query the suspect yourself.
- The key's hash counts only if the owner published it before the suspect's model existed, which may be long before its
  service did. Check that yourself, and take the hash from there.

## Checking it yourself

This needs Python with numpy, scipy and tqdm, and the AOW project's `verify.py`. To recompute the figures above:

    python verify.py --key grain.key --lists transcript.jsonl --commitment {commitment}

Your own check settles the matter. **Write its request from the service's own documentation.** Take no URL, body,
header, filter, id map or adapter from the owner: with those, an owner can make an innocent service's lists follow the
pattern. That is why this report omits the owner's request.

    python verify.py --key grain.key --commitment PUBLISHED_HASH --url YOUR_URL

`verify.py --help` shows how to give a body and headers, and `--max-history` for a service that limits a history's
length. Then read `p_value`, printed as p, and hold it to the standard of {standard:g}. You collected those responses
yourself, so the allowance in `dispute_p_value` does not apply.
"""


def escape_markdown(text: str) -> str:
    """Make a stranger's text inert in both Markdown and HTML."""
    return re.sub(r"[<>&\[\]`*_|\\~#@\r\n]|(?<=\w):(?=/)", lambda match: f"&#{ord(match[0])};", text)


def check_directory_is_new(directory: Path) -> None:
    if os.path.lexists(directory) and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists, and evidence is never overwritten; name a new directory")


def explain_p_values(transcript: Transcript, evidence: Evidence) -> list[str]:
    """Sentences on why the dispute p-value is above the p-value."""
    reasons = []
    if transcript.id_map:
        reasons.append("The owner translated the suspect's ids with a map, and a chosen map can accuse any service.")
    if transcript.request_has_ids:
        reasons.append("The owner's request named items, and a chosen list of items can accuse any service.")
    if evidence.answered < evidence.probes:
        reasons.append(
            f"{evidence.probes - evidence.answered:,} of the {evidence.probes:,} queries have no list. A service may "
            "refuse long histories or delisted items, but this record cannot show that the owner did not delete "
            "unfavorable responses."
        )
    if not reasons or evidence.log10_dispute_p_value == evidence.log10_p_value:
        return []
    return ["The two p-values below differ.", *reasons, "Your own check, described below, settles it."]


def write_bundle(directory: Path, key: WatermarkKey, transcript: Transcript, evidence: Evidence, suspect: str) -> None:
    """Only the responses to this key's queries are included, so that nothing of the owner's other keys shows."""
    sent_histories = dict.fromkeys(map(transcript.to_sent_history, api.queries([key], max_queries=evidence.probes)))
    histories = [history for history in sent_histories if history in transcript.responses]
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.write_text(directory / ".gitignore", "*\n")
    key.save(directory / "grain.key")
    lines = map(replace(transcript, suspect=None).format_line, histories)
    files.write_text(directory / "transcript.jsonl", "".join(lines), private=True)

    is_established = evidence.log10_dispute_p_value <= math.log10(DISPUTE_ALPHA)
    sentences = [(ESTABLISHED if is_established else NOT_ESTABLISHED).format(standard=DISPUTE_ALPHA)]
    sentences += explain_p_values(transcript, evidence)
    if evidence.verdict == "inconclusive":
        sentences.append(escape_markdown(evidence.message))
    timestamps = sorted(transcript.timestamps[history] for history in histories if history in transcript.timestamps)
    report = REPORT.format(
        headline="established" if is_established else "not established",
        explanation=" ".join(sentences),
        suspect=escape_markdown(suspect),
        p_value=format_p_value(evidence.log10_p_value),
        dispute_p_value=format_p_value(evidence.log10_dispute_p_value),
        standard=DISPUTE_ALPHA,
        query_count=evidence.probes,
        top_k=transcript.top_k,
        answered_count=evidence.answered,
        period=escape_markdown(f"From {timestamps[0]} to {timestamps[-1]}") if timestamps else "Not recorded",
        commitment=key.commitment,
        transcript_hash=files.hash_path(directory / "transcript.jsonl"),
        version=__version__,
        today=datetime.now(UTC).date(),
    )
    files.write_text(directory / "report.md", report, private=True)
