"""Image captioning in Keras: a frozen image encoder, and an LSTM that writes the caption word by word.

Kill it at any moment and run the same command again: it ends with exactly the same model.

    python train_keras.py --data_url flickr8k --captions token --mode check
    python train_keras.py --data_url flickr8k --config_path examples/flickr8k-cpu.yaml
    python train_keras.py --ckpt_load_name checkpoint --mode eval --split test
    python train_keras.py --ckpt_load_name checkpoint --mode predict --input photos

For a new model, edit the Network and Loss sections. For new data, edit the Data section.
The settings are in CaptionConfig, in config.py. The manual's page is docs/captioning.md.
"""

from __future__ import annotations

# This import comes first: it sets environment variables that choose TensorFlow, and keep its own log quiet.
import common  # noqa: F401

# isort: split
import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.initializers import Constant, RandomNormal

from common import files
from common.args import parse
from common.errors import UserError
from common.frameworks import imagenet
from common.frameworks import keras as backend
from common.frameworks.keras.weights_files import stored_vocabulary
from common.report import log
from common.run import Run
from common.tasks import images
from common.tasks.scan import Scan
from config import CaptionConfig
from tasks.captions import data, dinov2, gallery, sample, scores, words
from tasks.captions.data import Photo
from tasks.captions.features import Features

# The length of each encoder's vector for a whole image, and for one region of it.
WIDTHS = {"resnet18": 512, "resnet50": 2048, "dinov2_small": 768}
REGION_WIDTHS = {"resnet18": 512, "resnet50": 2048, "dinov2_small": 384}
SEARCH_BATCH = 32

# ---- Data ----


def load_data(run: Run, cfg: CaptionConfig, scan: Scan) -> data.Splits:
    """Each split's photos, with their captions as lists of words."""
    folder = run.data_dir or sample.write(run.scratch / "sample")
    splits = data.load(folder, cfg.captions, cfg.val_share, scan=scan)
    if cfg.mode != "eval" and not ("train" in splits and "val" in splits):
        raise UserError("the captions have no training split of two images or more: check --captions.")
    return splits


def make_vocabulary(cfg: CaptionConfig, photos: list[Photo]) -> list[str]:
    captions = (caption for photo in photos for caption in photo.captions)
    return words.vocabulary(captions, cfg.min_count, cfg.max_vocabulary)


def extract_features(run: Run, cfg: CaptionConfig, photos: list[Photo]) -> Features:
    """The encoder is frozen, so each image goes through it only once. Features keeps the results for restarts."""
    get_encoder = cache(lambda: make_encoder(cfg))  # a restart that finds every feature never builds it

    def compute(paths: list[Path]) -> np.ndarray:
        pixels = np.stack([images.square(path, cfg.image_size) for path in paths])  # (batch, side, side, 3)
        return get_encoder().predict_on_batch(pixels)

    paths = {photo.digest: photo.path for photo in photos}
    return Features(run, encoder_name(cfg), paths, compute)


def encoder_name(cfg: CaptionConfig) -> str:
    """Names everything but the image that the features depend on."""
    weights = imagenet.digest(cfg.encoder, cfg.imagenet_file)[:12] if cfg.imagenet else "random"
    grid = f"-grid{cfg.attention_grid}" if cfg.attention_grid else ""
    return f"{cfg.encoder}-{cfg.image_size}-{weights}{grid}"


def examples(
    cfg: CaptionConfig, photos: list[Photo], model: keras.Model, features: Features
) -> tuple[backend.MakeBatch, int]:
    """A function that makes a batch from the numbers of some captions, and the number of captions."""
    image_keys = [photo.digest for photo in photos for _ in photo.captions]
    captions = [caption for photo in photos for caption in photo.captions]
    vocabulary = model.get_layer("vocabulary").get_vocabulary()
    all_ids = words.encode(captions, vocabulary, cfg.max_words)  # (captions, max_words + 2), padded with 0

    def make_batch(indices: np.ndarray) -> tuple[object, ...]:
        ids = all_ids[indices]
        longest = np.count_nonzero(ids.any(axis=0))
        previous_words = ids[:, : longest - 1]  # (batch, words)
        next_words = ids[:, 1:longest]  # each word is the target of those before it
        weights = np.int32(next_words != words.PAD)  # padding does not count in the loss
        image_features = features[[image_keys[index] for index in indices]]  # (batch, features)
        return (image_features, previous_words), next_words, weights

    return make_batch, len(all_ids)


def validation_batches(cfg: CaptionConfig, make_batch: backend.MakeBatch, count: int) -> tf.data.Dataset:
    batches = np.array_split(np.arange(count), max(count // cfg.batch_size, 1))
    if cfg.validation_steps:
        batches = batches[: cfg.validation_steps]
    return backend.dataset(make_batch, lambda: batches, len(batches))


def check(run: Run, cfg: CaptionConfig, scan: Scan) -> None:
    """For --mode check: count the words, and show some samples as the network will get them."""
    photos = load_data(run, cfg, scan)["train"]
    vocabulary = make_vocabulary(cfg, photos)
    data.log_words(photos, vocabulary, cfg.max_words)
    path = run.output_dir / f"{run.name}-check.html"
    gallery.write_samples(path, photos, vocabulary, cfg.max_words, cfg.image_size)
    scan.conclude(path)


# ---- Network ----


def conv_bn(
    x: tf.Tensor, conv_name: str, bn_name: str, outputs: int, size: int, stride: int = 1
) -> tf.Tensor:
    x = layers.ZeroPadding2D(size // 2)(x)  # padding="same" would pad unevenly at stride 2
    x = layers.Conv2D(outputs, size, stride, use_bias=False, name=conv_name)(x)
    return layers.BatchNormalization(epsilon=1e-5, name=bn_name)(x)


def residual_block(x: tf.Tensor, name: str, width: int, stride: int, is_deep: bool) -> tf.Tensor:
    """ResNet-18's two convolutions, or with `is_deep` ResNet-50's three."""
    if is_deep:
        y = layers.ReLU()(conv_bn(x, f"{name}.conv1", f"{name}.bn1", width, 1))
        y = layers.ReLU()(conv_bn(y, f"{name}.conv2", f"{name}.bn2", width, 3, stride))
        y = conv_bn(y, f"{name}.conv3", f"{name}.bn3", 4 * width, 1)
    else:
        y = layers.ReLU()(conv_bn(x, f"{name}.conv1", f"{name}.bn1", width, 3, stride))
        y = conv_bn(y, f"{name}.conv2", f"{name}.bn2", width, 3)
    if x.shape != y.shape:
        x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", y.shape[-1], 1, stride)
    return layers.ReLU()(layers.Add()([x, y]))


def resnet(cfg: CaptionConfig) -> keras.Model:
    """From RGB values of 0 to 255 to pooled features. Its layers are named as in timm, so that the weights load."""
    keras.utils.set_random_seed(0)  # so that the features are always the same, even without ImageNet weights
    is_deep = cfg.encoder == "resnet50"
    pixels = keras.Input((cfg.image_size, cfg.image_size, 3))
    x = layers.Rescaling(1 / imagenet.STD, -imagenet.MEAN / imagenet.STD)(pixels)
    x = layers.ReLU()(conv_bn(x, "conv1", "bn1", 64, 7, stride=2))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    depths = (3, 4, 6, 3) if is_deep else (2, 2, 2, 2)
    for stage, (width, depth) in enumerate(zip((64, 128, 256, 512), depths), start=1):
        for block in range(depth):
            stride = 2 if stage > 1 and block == 0 else 1
            x = residual_block(x, f"layer{stage}.{block}", width, stride, is_deep)
    model = keras.Model(pixels, layers.GlobalAveragePooling2D(name="pool")(x), name=cfg.encoder)
    if cfg.imagenet:
        backend.load_timm(model, imagenet.resnet(cfg.encoder, cfg.imagenet_file))
    return model


def make_encoder(cfg: CaptionConfig) -> keras.Model:
    """From an image to one vector: the features of the whole image, then those of each region."""
    if cfg.encoder == "dinov2_small":
        pixels, class_token, feature_map = dinov2.build(cfg.image_size, imagenet.dinov2(cfg.imagenet_file))
        features = layers.Concatenate()([class_token, layers.GlobalAveragePooling2D()(feature_map)])
    else:
        model = resnet(cfg)
        pixels, features = model.input, model.output
        feature_map = model.get_layer("pool").input  # (batch, side, side, channels)
    if cfg.attention_grid:
        regions = backend.pool_to_grid(feature_map, cfg.attention_grid)
        features = layers.Concatenate()([features, layers.Flatten()(regions)])
    return keras.Model(pixels, features, name=cfg.encoder)


def feature_size(cfg: CaptionConfig) -> int:
    return WIDTHS[cfg.encoder] + cfg.attention_grid**2 * REGION_WIDTHS[cfg.encoder]


def apply_layers(stack: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in stack:
        x = layer(x)
    return x


def region_attention(cfg: CaptionConfig, region_features: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function that adds to each of the LSTM's outputs a weighted mean of the image's regions."""
    region_layers = [
        layers.Reshape((cfg.attention_grid**2, REGION_WIDTHS[cfg.encoder])),
        layers.BatchNormalization(momentum=0.9, name="region_feature_norm"),
        layers.Dropout(cfg.dropout),
        layers.Dense(cfg.hidden_size, name="region_embedding"),
        layers.LayerNormalization(gamma_initializer=Constant(0.2), name="region_norm"),
    ]
    regions = apply_layers(region_layers, region_features)  # (batch, regions, hidden)
    query_layers = [layers.Dense(cfg.hidden_size, name="query"), layers.Rescaling(0.25)]
    attention = layers.Attention()

    def attend(states: tf.Tensor) -> tf.Tensor:  # (batch, words, hidden)
        queries = apply_layers(query_layers, states)
        return states + attention([queries, regions])

    return attend


def networks(cfg: CaptionConfig, vocabulary: list[str]) -> tuple[keras.Model, keras.Model]:
    """Two models that share their layers. From an image's features and some words, they predict each next word.

    The captioner reads the words as text, and is the one that is published.
    The decoder reads their numbers, and is the one that is trained, since text cannot be spread over GPUs.
    """
    lookup = layers.StringLookup(vocabulary=vocabulary, mask_token="", oov_token="<unk>", name="vocabulary")
    embedding = layers.Embedding(
        len(vocabulary), cfg.embedding_size, RandomNormal(0, 1), name="word_embedding"
    )
    image_layers = [
        layers.BatchNormalization(momentum=0.9, name="feature_norm"),
        layers.Dropout(cfg.dropout),
        layers.Dense(cfg.embedding_size, name="image_embedding"),
        layers.LayerNormalization(gamma_initializer=Constant(0.5), name="image_norm"),
        layers.Reshape((1, cfg.embedding_size)),
    ]
    lstm_layers = [
        layers.Add(),  # the image is added to every word
        layers.Dropout(cfg.dropout),
        layers.LSTM(cfg.hidden_size, return_sequences=True, name="lstm"),
    ]
    output_layers = [
        layers.Dropout(cfg.dropout),
        layers.Dense(len(vocabulary), name="next_word"),
    ]

    features = keras.Input((feature_size(cfg),), name="features")
    image_features, attend = features, None
    if cfg.attention_grid:
        image_features = features[:, : WIDTHS[cfg.encoder]]
        attend = region_attention(cfg, features[:, WIDTHS[cfg.encoder] :])
    image = apply_layers(image_layers, image_features)  # (batch, 1, embedding)

    def next_word_logits(ids: tf.Tensor) -> tf.Tensor:
        states = apply_layers(lstm_layers, [embedding(ids), image])  # (batch, words, hidden)
        if attend:
            states = attend(states)
        return apply_layers(output_layers, states)  # (batch, words, vocabulary)

    text = keras.Input((None,), dtype="string", name="text")
    ids = keras.Input((None,), dtype="int32")
    captioner = keras.Model([features, text], next_word_logits(lookup(text)), name="captioner")
    decoder = keras.Model([features, ids], next_word_logits(ids), name="decoder")
    return captioner, decoder


# ---- Loss ----


def compile_model(cfg: CaptionConfig, model: keras.Model) -> None:
    """Cross-entropy, as the mean over the words that are not padding."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    optimizer = keras.optimizers.Adam(cfg.lr, use_ema=cfg.ema_decay > 0, ema_momentum=cfg.ema_decay)
    model.compile(optimizer, loss, weighted_metrics=["accuracy"], jit_compile=False)


# ---- Training ----


def make_callbacks(run: Run, cfg: CaptionConfig) -> list[keras.callbacks.Callback]:
    callbacks = [
        keras.callbacks.TensorBoard(run.output_dir / run.name / "tensorboard", write_graph=False),
        keras.callbacks.EarlyStopping(patience=cfg.patience),
        keras.callbacks.ReduceLROnPlateau(
            factor=0.1, patience=max(1, cfg.patience // 5), min_lr=cfg.lr / 1000
        ),
    ]
    if cfg.ema_decay:  # the averaged weights are then the ones that are validated and published
        callbacks.append(keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
    return callbacks


def train(run: Run, cfg: CaptionConfig) -> None:
    splits = load_data(run, cfg, Scan(cfg, run.remember))
    vocabulary = make_vocabulary(cfg, splits["train"])
    vocabulary = words.continued_vocabulary(stored_vocabulary(run.loaded_weights), vocabulary)
    keras.utils.set_random_seed(cfg.seed)
    with backend.strategy().scope():  # on every GPU
        captioner, decoder = networks(cfg, vocabulary)
        compile_model(cfg, decoder)

    # Resumable restores the model, the optimizer and the callbacks, if there is a checkpoint. It also saves them.
    callbacks = make_callbacks(run, cfg)
    fingerprint = data.fingerprint(splits) + encoder_name(cfg)
    resumable = backend.Resumable(run, decoder, callbacks, published=captioner, data=fingerprint)
    features = extract_features(run, cfg, splits["train"] + splits["val"])

    if not run.record.finished:
        captioner.summary(line_length=80, print_fn=log.info)
        make_train_batch, train_count = examples(cfg, splits["train"], captioner, features)
        make_val_batch, val_count = examples(cfg, splits["val"], captioner, features)
        decoder.fit(
            resumable.batches(make_train_batch, train_count, max_steps=cfg.steps_per_epoch),
            validation_data=validation_batches(cfg, make_val_batch, val_count),
            callbacks=[*callbacks, resumable],
            shuffle=False,  # `resumable.batches` shuffles
            verbose=0,
            **resumable.epochs,  # initial_epoch and epochs
        )

    best = backend.Saved(captioner)
    run.load_best(best)
    photos = splits["val"][:24]
    captions = caption_all(run, cfg, best.model, photos, features)
    gallery.write(run.output_dir / run.name / "predictions.html", photos, captions)


# ---- Evaluation ----


def evaluate(run: Run, cfg: CaptionConfig, model: keras.Model, photos: list[Photo]) -> dict[str, float]:
    """The loss, and the BLEU scores of the captions that the model generates."""
    features = extract_features(run, cfg, photos)
    vocabulary = tf.constant(model.get_layer("vocabulary").get_vocabulary())

    def with_text(inputs: tuple[tf.Tensor, tf.Tensor], *targets_and_weights: tf.Tensor) -> tuple[object, ...]:
        image_features, ids = inputs
        return (image_features, tf.gather(vocabulary, ids)), *targets_and_weights

    make_batch, count = examples(cfg, photos, model, features)
    batches = validation_batches(cfg, make_batch, count).map(with_text)
    compile_model(cfg, model)
    loss, _ = model.evaluate(batches, verbose=0)
    captions = caption_all(run, cfg, model, photos, features)
    return {**scores.summary(captions, photos), "val_loss": loss}


# ---- Prediction ----


def beam_search(cfg: CaptionConfig, model: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    """A function from a batch of features to captions. It only calls the model, so it fits any decoder."""
    vocabulary = tf.constant(model.get_layer("vocabulary").get_vocabulary())
    size = len(vocabulary)
    beams = cfg.beam_size
    impossible = -1e9  # as a log-probability
    never_generated = np.where(np.arange(size) < words.END, impossible, 0).astype(np.float32)  # such as <unk>
    only_padding = tf.one_hot(words.PAD, size, 0.0, impossible)  # after a caption has ended

    @tf.function(input_signature=[tf.TensorSpec(model.inputs[0].shape)])
    def generate(features: tf.Tensor) -> tf.Tensor:
        batch = tf.shape(features)[0]
        features = tf.repeat(features, beams, axis=0)  # (batch * beams, features)
        ids = tf.fill([batch, beams, 1], words.START)  # (batch, beams, words so far)
        totals = tf.tile(
            tf.one_hot([0], beams, 0.0, impossible), [batch, 1]
        )  # at first, only one beam counts
        has_ended = tf.zeros([batch, beams], tf.bool)

        while tf.shape(ids)[2] <= cfg.max_words and not tf.reduce_all(has_ended):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(ids, tf.TensorShape([None] * 3))])
            # Score every next word for every beam.
            text = tf.gather(vocabulary, tf.reshape(ids, [batch * beams, -1]))
            logits = model([features, text])[:, -1]
            log_probs = tf.reshape(tf.nn.log_softmax(logits) + never_generated, [batch, beams, size])
            is_repeat = tf.reduce_max(tf.one_hot(ids, size), axis=2)
            log_probs -= cfg.repeat_penalty * is_repeat
            candidates = totals[..., None] + tf.where(has_ended[..., None], only_padding, log_probs)
            # Keep the best pairs of a beam and a word.
            totals, chosen = tf.math.top_k(tf.reshape(candidates, [batch, beams * size]), beams)
            chosen_beams, chosen_words = chosen // size, chosen % size
            ids = tf.concat([tf.gather(ids, chosen_beams, batch_dims=1), chosen_words[..., None]], axis=2)
            has_ended = chosen_words <= words.END

        lengths = tf.math.count_nonzero(ids[..., 1:], axis=2, dtype=tf.float32)
        best_beams = tf.argmax(totals / lengths**cfg.length_power, axis=1)
        best_ids = tf.gather(ids, best_beams, batch_dims=1)  # (batch, words)
        best_words = tf.where(best_ids > words.END, tf.gather(vocabulary, best_ids), "")
        captions = tf.strings.strip(tf.strings.reduce_join(best_words, axis=1, separator=" "))
        return tf.strings.regex_replace(captions, r" ?(\p{Han}) ?", r"\1")  # Chinese has no spaces

    return generate


def caption_all(
    run: Run, cfg: CaptionConfig, model: keras.Model, photos: list[Photo], features: Features
) -> list[str]:
    generate = beam_search(cfg, model)
    captions = []
    for start in run.watch(range(0, len(photos), SEARCH_BATCH), "captioning"):
        keys = [photo.digest for photo in photos[start : start + SEARCH_BATCH]]
        captions += [text.decode() for text in generate(features[keys]).numpy()]
    return captions


def predict(run: Run, cfg: CaptionConfig, model: keras.Model) -> None:
    paths = Scan(cfg).images_to_predict(run.input)
    photos = [Photo(path, digest=files.digest(path)) for path in paths.values()]
    captions = caption_all(run, cfg, model, photos, extract_features(run, cfg, photos))
    answers = dict(zip(paths, captions))
    for name, caption in answers.items():
        log.info(f"{name}: {caption}")
    text = json.dumps(answers, indent=2, ensure_ascii=False)
    files.write(run.output_dir / f"{run.name}-predictions.json", text.encode(errors="backslashreplace"))
    gallery.write(run.output_dir / f"{run.name}-predictions.html", photos, captions)


# ---- Export ----


def export(run: Run, cfg: CaptionConfig, model: keras.Model) -> None:
    """A SavedModel that holds the encoder and the search too: it turns pixels into captions."""
    encoder = make_encoder(cfg)
    generate = beam_search(cfg, model)
    signature = tf.TensorSpec(encoder.input_shape, name="pixels")
    path = run.output_dir / f"{run.name}-savedmodel"
    backend.export(lambda pixels: generate(encoder(pixels)), signature, [encoder, model], path)


# ---- Main ----


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(CaptionConfig, argv, __doc__)
    setup = partial(backend.setup, cpu_devices=cfg.cpu_devices)
    # Run finds the newest checkpoint, fills in the settings that are inherited, and uploads the results.
    with Run(cfg, setup, monitor="val_loss") as run:
        if cfg.encoder == "dinov2_small" and not cfg.imagenet:
            raise UserError("--encoder dinov2_small needs its pretrained weights: add --imagenet true.")
        if cfg.mode == "check":
            check(run, cfg, Scan(cfg))
            return
        if cfg.mode == "train":
            train(run, cfg)
            return

        saved = backend.Saved()
        run.resume(saved)  # loads the best model from its .keras file
        model = saved.model
        if [tuple(x.shape) for x in model.inputs] != [(None, feature_size(cfg)), (None, None)]:
            raise UserError(f"{run.name!r} is not a captioner for {cfg.encoder}: check --encoder.")
        if cfg.mode == "eval":
            splits = load_data(run, cfg, Scan(cfg, run.remember))
            split = run.choose_split(splits, data.fingerprint(splits) + encoder_name(cfg))
            run.report(evaluate(run, cfg, model, splits[split]))
        elif cfg.mode == "predict":
            predict(run, cfg, model)
        else:
            export(run, cfg, model)


if __name__ == "__main__":
    main()
