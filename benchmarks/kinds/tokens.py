"""How many tokens of a sentence may be replaced by anything, for DistilBERT as it is."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import smoothjax as sj
from benchmarks import kinds, timing

NAME, KEEP, LENGTH = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 0.3, 32
TOKENS = np.array([0, 1])


def call(bert: torch.nn.Module, tokens: torch.Tensor, context: dict[str, torch.Tensor]) -> Any:
    """Puts back the start, the end and the padding, which follow from the length alone."""
    tokens = torch.where(context["frame"] < 0, tokens, context["frame"])
    return bert(input_ids=tokens, attention_mask=context["mask"])


def main() -> None:
    parser = kinds.parser(__doc__)
    parser.add_argument("sentences", type=Path, help="dev.tsv of SST-2: a text and its `label`")
    parser.add_argument("--every", type=int, default=10, help="the step between sentences")
    parser.add_argument("--dtype", default="float32", help="such as bfloat16")
    options = parser.parse_args()
    table, tokenizer = pd.read_csv(options.sentences, sep="\t"), AutoTokenizer.from_pretrained(NAME)
    sentences = list(table.drop(columns="label").squeeze())
    text = tokenizer(
        sentences,
        padding="max_length",
        truncation=True,
        max_length=LENGTH,
        return_tensors="np",
        return_special_tokens_mask=True,
    )
    frame = np.where(text.special_tokens_mask, text.input_ids, -1)
    bert = AutoModelForSequenceClassification.from_pretrained(NAME, dtype=options.dtype)
    run = sj.certify_dataset(
        kinds.KEY,
        sj.from_torch(bert, call=call),
        text.input_ids,
        table.label.to_numpy(),
        sj.Ablation(KEEP, fill=tokenizer.mask_token_id),
        path=options.results / "tokens.tsv",
        context={"frame": frame, "mask": text.attention_mask},
        every=options.every,
        num_samples=300,
        num_selection_samples=16,
        stop=sj.StopAtRadii(TOKENS),
    )
    shares = (f"{100 * share:.1f}" for share in run.certified_accuracy(TOKENS))
    timing.print_table(["Replaced tokens", *map(str, TOKENS)], [["Certified accuracy", *shares]])


if __name__ == "__main__":
    main()
