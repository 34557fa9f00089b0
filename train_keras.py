"""Image captioning with a ResNet and an LSTM, in Keras. Kill it anywhere: the same command continues exactly.

python train_keras.py --data_url flickr8k --captions token --mode check
python train_keras.py --data_url flickr8k --config_path examples/flickr8k-cpu.yaml
python train_keras.py --ckpt_load_name checkpoint --mode eval --split test
python train_keras.py --ckpt_load_name checkpoint --mode predict --input photos
"""

from __future__ import annotations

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
from common.frameworks.keras_files import stored_vocabulary
from common.report import log
from common.run import Run
from common.run.features import Features
from common.tasks import images
from common.tasks.captions import data, gallery, sample, scores, words
from common.tasks.captions.data import Photo
from common.tasks.scan import Scan
from config import CaptionConfig

WIDTHS = {"resnet18": 512, "resnet50": 2048}
SEARCH_BATCH = 32


def resnet(cfg: CaptionConfig) -> keras.Model:
    """From RGB values of 0 to 255 to pooled features. Named as in timm, so that its weights load."""

    def conv_bn(x: tf.Tensor, conv: str, norm: str, outputs: int, size: int, stride: int = 1) -> tf.Tensor:
        x = layers.ZeroPadding2D(size // 2)(x)  # "same" would pad unevenly at stride 2
        x = layers.Conv2D(outputs, size, stride, use_bias=False, name=conv)(x)
        return layers.BatchNormalization(epsilon=1e-5, name=norm)(x)

    keras.utils.set_random_seed(0)  # so that even without ImageNet the features are always the same
    is_deep, pixels = cfg.encoder == "resnet50", keras.Input((cfg.image_size, cfg.image_size, 3))
    x = layers.Rescaling(1 / imagenet.STD, -imagenet.MEAN / imagenet.STD)(pixels)
    x = layers.ReLU()(conv_bn(x, "conv1", "bn1", 64, 7, stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate((3, 4, 6, 3) if is_deep else (2, 2, 2, 2)):
        for block in range(count):
            name, width, stride = f"layer{stage + 1}.{block}", 64 << stage, 2 if stage and not block else 1
            deep = (width, 1, 1), (width, 3, stride), (4 * width, 1, 1)  # outputs, size and stride
            plain = (width, 3, stride), (width, 3, 1)
            y = x
            for n, shape in enumerate(deep if is_deep else plain, 1):
                y = conv_bn(layers.ReLU()(y) if n > 1 else y, f"{name}.conv{n}", f"{name}.bn{n}", *shape)
            if x.shape != y.shape:
                x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", y.shape[-1], 1, stride)
            x = layers.ReLU()(layers.Add()([x, y]))
    model = keras.Model(pixels, layers.GlobalAveragePooling2D()(x), name=cfg.encoder)
    if cfg.imagenet:
        backend.load_timm(model, imagenet.resnet(cfg.encoder, cfg.imagenet_file))
    return model


def networks(cfg: CaptionConfig, vocabulary: list[str]) -> tuple[keras.Model, keras.Model]:
    """From an image's features and the words so far to the logits of each next word.

    Two models share the layers. The captioner reads text, and is what gets published.
    The decoder reads word numbers, and is what trains, since text cannot be spread over GPUs.
    """
    lookup = layers.StringLookup(vocabulary=vocabulary, mask_token="", oov_token="<unk>", name="vocabulary")
    embed = layers.Embedding(len(vocabulary), cfg.embedding_size, RandomNormal(0, 1), name="word_embedding")
    see = [
        layers.BatchNormalization(momentum=0.9, name="feature_norm"),
        layers.Dropout(cfg.dropout),
        layers.Dense(cfg.embedding_size, name="image_embedding"),
        layers.LayerNormalization(gamma_initializer=Constant(0.5), name="image_norm"),
        layers.Reshape((1, cfg.embedding_size)),
    ]
    speak = [
        layers.Add(),  # the image joins every word
        layers.Dropout(cfg.dropout),
        layers.LSTM(cfg.hidden_size, return_sequences=True, name="lstm"),
        layers.Dropout(cfg.dropout),
        layers.Dense(len(vocabulary), name="next_word"),
    ]
    features = keras.Input((WIDTHS[cfg.encoder],), name="features")
    text, ids = keras.Input((None,), dtype="string", name="text"), keras.Input((None,), dtype="int32")
    image = through(see, features)
    return (
        keras.Model([features, text], through(speak, [embed(lookup(text)), image]), name="captioner"),
        keras.Model([features, ids], through(speak, [embed(ids), image]), name="decoder"),
    )


def through(stack: list[keras.Layer], x: tf.Tensor) -> tf.Tensor:
    for layer in stack:
        x = layer(x)
    return x


def prepare(cfg: CaptionConfig, model: keras.Model) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="mean_with_sample_weight")
    model.compile(keras.optimizers.Adam(cfg.lr), loss, weighted_metrics=["accuracy"], jit_compile=False)


def examples(
    cfg: CaptionConfig, photos: list[Photo], model: keras.Model, features: Features
) -> tuple[backend.MakeBatch, int]:
    """Whole captions: each word is the target of those before it, and padding has no weight."""
    keys = [photo.digest for photo in photos for _ in photo.captions]
    captions = [caption for photo in photos for caption in photo.captions]
    rows = words.encode(captions, model.get_layer("vocabulary").get_vocabulary(), cfg.max_words)

    def make_batch(indices: np.ndarray) -> tuple[object, ...]:
        ids = rows[indices, : np.count_nonzero(rows[indices].any(0))]
        weights = np.int32(ids[:, 1:] != words.PAD)
        return (features[[keys[i] for i in indices]], ids[:, :-1]), ids[:, 1:], weights

    return make_batch, len(rows)


def validation(cfg: CaptionConfig, make_batch: backend.MakeBatch, count: int) -> tf.data.Dataset:
    rows = np.array_split(np.arange(count), max(count // cfg.batch_size, 1))[: cfg.validation_steps or None]
    return backend.dataset(make_batch, lambda: rows, len(rows))


def beam_search(cfg: CaptionConfig, model: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    """From a batch of features to captions. It only calls the model, so it fits any decoder."""
    vocabulary, beams = tf.constant(model.get_layer("vocabulary").get_vocabulary()), cfg.beam_size
    size = len(vocabulary)
    never = np.where(np.arange(size) < words.END, -1e9, 0).astype(np.float32)  # padding, unknown and start
    only_padding = tf.one_hot(words.PAD, size, 0.0, -1e9)

    @tf.function(input_signature=[tf.TensorSpec(model.inputs[0].shape)])
    def search(features: tf.Tensor) -> tf.Tensor:
        count, repeated = tf.shape(features)[0], tf.repeat(features, beams, axis=0)
        ids = tf.fill([count, beams, 1], words.START)
        totals = tf.tile(tf.one_hot([0], beams, 0.0, -1e9), [count, 1])  # the beams begin as one
        has_ended = tf.zeros([count, beams], tf.bool)
        while tf.shape(ids)[2] <= cfg.max_words and not tf.reduce_all(has_ended):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(ids, tf.TensorShape([None] * 3))])
            logits = model([repeated, tf.gather(vocabulary, tf.reshape(ids, [count * beams, -1]))])[:, -1]
            chances = tf.reshape(tf.nn.log_softmax(logits) + never, [count, beams, size])
            chances -= cfg.repeat_penalty * tf.reduce_max(tf.one_hot(ids, size), 2)
            candidates = totals[..., None] + tf.where(has_ended[..., None], only_padding, chances)
            totals, chosen = tf.math.top_k(tf.reshape(candidates, [count, beams * size]), beams)
            ids = tf.concat([tf.gather(ids, chosen // size, batch_dims=1), chosen[..., None] % size], 2)
            has_ended = chosen % size <= words.END
        lengths = tf.math.count_nonzero(ids[..., 1:], 2, dtype=tf.float32)
        best = tf.gather(ids, tf.argmax(totals / lengths**cfg.length_power, 1), batch_dims=1)
        spoken = tf.where(best > words.END, tf.gather(vocabulary, best), "")
        text = tf.strings.strip(tf.strings.reduce_join(spoken, 1, separator=" "))
        return tf.strings.regex_replace(text, r" ?(\p{Han}) ?", r"\1")  # Chinese has no spaces

    return search


def extract(run: Run, cfg: CaptionConfig, photos: list[Photo]) -> Features:
    """The encoder is frozen, so each image goes through it once."""
    encoder = cache(lambda: resnet(cfg))  # a restart that finds every feature never builds it

    def compute(paths: list[Path]) -> np.ndarray:
        return encoder().predict_on_batch(np.stack([images.square(path, cfg.image_size) for path in paths]))

    return Features(run, encoder_name(cfg), {photo.digest: photo.path for photo in photos}, compute)


def encoder_name(cfg: CaptionConfig) -> str:
    weights = imagenet.digest(cfg.encoder, cfg.imagenet_file)[:12] if cfg.imagenet else "random"
    return f"{cfg.encoder}-{cfg.image_size}-{weights}"


def caption_all(
    run: Run, cfg: CaptionConfig, model: keras.Model, photos: list[Photo], features: Features
) -> list[str]:
    search, keys = beam_search(cfg, model), [photo.digest for photo in photos]
    batches = [keys[start : start + SEARCH_BATCH] for start in range(0, len(keys), SEARCH_BATCH)]
    found = [search(features[batch]).numpy() for batch in run.watch(batches, "captioning")]
    return [text.decode() for text in np.concatenate(found)]


def evaluate(run: Run, cfg: CaptionConfig, model: keras.Model, photos: list[Photo]) -> dict[str, float]:
    features = extract(run, cfg, photos)
    batches = validation(cfg, *examples(cfg, photos, model, features))
    vocabulary = tf.constant(model.get_layer("vocabulary").get_vocabulary())
    prepare(cfg, model)
    as_text = batches.map(lambda x, y, weights: ((x[0], tf.gather(vocabulary, x[1])), y, weights))
    loss, _ = model.evaluate(as_text, verbose=0)
    return {**scores.summary(caption_all(run, cfg, model, photos, features), photos), "val_loss": loss}


def train(run: Run, cfg: CaptionConfig) -> None:
    splits = load_data(run, cfg, Scan(cfg, run.remember))
    vocabulary = make_vocabulary(cfg, splits["train"])
    vocabulary = words.continued_vocabulary(stored_vocabulary(run.loaded_weights), vocabulary)
    keras.utils.set_random_seed(cfg.seed)
    with backend.strategy().scope():
        model, decoder = networks(cfg, vocabulary)
        prepare(cfg, decoder)
    cut_after = max(1, cfg.patience // 5)
    callbacks = [
        keras.callbacks.TensorBoard(run.output_dir / run.name / "tensorboard", write_graph=False),
        keras.callbacks.EarlyStopping(patience=cfg.patience),
        keras.callbacks.ReduceLROnPlateau(factor=0.1, patience=cut_after, min_lr=cfg.lr / 1000),
    ]
    fingerprint = data.fingerprint(splits) + encoder_name(cfg)
    resumable = backend.Resumable(run, decoder, callbacks, published=model, data=fingerprint)
    features = extract(run, cfg, splits["train"] + splits["val"])

    if not run.record.finished:
        model.summary(line_length=80, print_fn=log.info)
        make_batch, count = examples(cfg, splits["train"], model, features)
        decoder.fit(
            resumable.batches(make_batch, count, max_steps=cfg.steps_per_epoch),
            validation_data=validation(cfg, *examples(cfg, splits["val"], model, features)),
            callbacks=[*callbacks, resumable],
            shuffle=False,
            verbose=0,
            **resumable.epochs,
        )

    run.load_best(best := backend.Saved(model))
    shown, page = splits["val"][:24], run.output_dir / run.name / "predictions.html"
    gallery.write(page, shown, caption_all(run, cfg, best.model, shown, features))


def check(run: Run, cfg: CaptionConfig, scan: Scan) -> None:
    photos = load_data(run, cfg, scan)["train"]
    vocabulary, page = make_vocabulary(cfg, photos), run.output_dir / f"{run.name}-check.html"
    data.log_words(photos, vocabulary, cfg.max_words)
    gallery.write_samples(page, photos, vocabulary, cfg.max_words, cfg.image_size)
    scan.conclude(page)


def predict(run: Run, cfg: CaptionConfig, model: keras.Model) -> None:
    paths = Scan(cfg).images_to_predict(run.input)
    photos = [Photo(path, digest=files.digest(path)) for path in paths.values()]
    answers = dict(zip(paths, caption_all(run, cfg, model, photos, extract(run, cfg, photos))))
    for name, caption in answers.items():
        log.info(f"{name}: {caption}")
    text = json.dumps(answers, indent=2, ensure_ascii=False)
    files.write(run.output_dir / f"{run.name}-predictions.json", text.encode(errors="backslashreplace"))
    gallery.write(run.output_dir / f"{run.name}-predictions.html", photos, list(answers.values()))


def export(run: Run, cfg: CaptionConfig, model: keras.Model) -> None:
    encoder, search = resnet(cfg), beam_search(cfg, model)
    pixels = tf.TensorSpec(encoder.input_shape, name="pixels")
    path = run.output_dir / f"{run.name}-savedmodel"
    backend.export(lambda pixels: search(encoder(pixels)), pixels, [encoder, model], path)


def load_data(run: Run, cfg: CaptionConfig, scan: Scan) -> data.Splits:
    folder = run.data_dir or sample.write(run.scratch / "sample")
    splits = data.load(folder, cfg.captions, cfg.val_share, scan=scan)
    if cfg.mode != "eval" and not ("train" in splits and "val" in splits):
        raise UserError("the captions have no training split of two images or more: check --captions.")
    return splits


def make_vocabulary(cfg: CaptionConfig, photos: list[Photo]) -> list[str]:
    captions = (caption for photo in photos for caption in photo.captions)
    return words.vocabulary(captions, cfg.min_count, cfg.max_vocabulary)


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(CaptionConfig, argv, __doc__)
    with Run(cfg, partial(backend.setup, cpu_devices=cfg.cpu_devices), monitor="val_loss") as run:
        if cfg.mode == "check":
            check(run, cfg, Scan(cfg))
            return
        if cfg.mode == "train":
            train(run, cfg)
            return
        run.resume(saved := backend.Saved())
        if [tuple(x.shape) for x in saved.model.inputs] != [(None, WIDTHS[cfg.encoder]), (None, None)]:
            raise UserError(f"{cfg.ckpt_load_name!r} is no captioner for {cfg.encoder}: check --encoder.")
        if cfg.mode == "eval":
            splits = load_data(run, cfg, Scan(cfg, run.remember))
            split = run.choose_split(splits, data.fingerprint(splits) + encoder_name(cfg))
            run.report(evaluate(run, cfg, saved.model, splits[split]))
        elif cfg.mode == "predict":
            predict(run, cfg, saved.model)
        else:
            export(run, cfg, saved.model)


if __name__ == "__main__":
    main()
