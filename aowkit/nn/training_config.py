"""The hyperparameters of one training run. profiles.py chooses their values."""

from dataclasses import dataclass

LIST_LENGTH = 100  # how many items of each ranking an attacker sees


@dataclass(frozen=True)
class TrainingConfig:
    """The defaults are the authors' for ML-1M."""

    epochs: int = 1000
    steps: int = 0  # if above 0, this replaces `epochs`
    learning_rate: float = 1e-3  # the peak of the schedule
    batch_size: int = 128  # rows
    max_len: int = 200  # tokens in a row
    dropout: float = 0.1
    attention_dropout: float = 0.1
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.999)  # AdamW's; the first is also Muon's momentum
    muon_update_rms: float = 0.2  # AdamW's updates are about this large, so one learning rate serves both
    negative_count: int = 0  # items in the sampled softmax; 0 for the full softmax

    # BERT4Rec's cloze task
    mask_probability: float = 0.2
    max_masked_count: int = 40  # in a row
    last_item_mask_probability: float = 0.1  # in addition, since inference always masks the last position
    random_token_probability: float = 0.1  # of an item to predict
    keep_token_probability: float = 0.1

    # The watermark (section 4.3)
    wdr: float = 0.0
    use_weighted_loss: bool = False  # the WDR weighs a loss term, and does not count copies
    validation_weight: float = 1.0  # of the watermark's validation set, relative to the users'

    # GRO and the attacks
    gro_lambda: float = 1.0  # the weight of the swap loss
    num_generated_sequences: int = 3000
    generated_length: int = 200
    use_spectral_init: bool = False  # initialize a student's embeddings from the victim's lists

    is_fast: bool = False  # the fast profile: sequence packing, Muon, and a learning-rate schedule
    is_warm_start: bool = False
    keep_last_checkpoint: bool = False  # and not the one with the best validation score
    all_events: bool = False  # the validation items are trained on too
    float32: bool = False
    seed: int = 0
