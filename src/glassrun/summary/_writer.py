"""The writer. Its methods have the names, arguments and defaults of torch's."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from glassrun._util.errors import GlassrunError
from glassrun._util.files import StrPath
from glassrun._util.redaction import redacted
from glassrun.summary import _graphs, _histograms, _media, _plugins, _projector
from glassrun.summary._event_writer import EventWriter, Step, Time
from glassrun.summary._outbox import Wastebasket
from glassrun.summary._paths import sub_run
from glassrun.summary._values import Call, quick_float


class SummaryWriter(EventWriter):
    """Writes event files for TensorBoard, in place of `torch.utils.tensorboard.SummaryWriter`.

        with SummaryWriter("runs/first") as writer:
            writer.add_scalar("loss", loss, step)

    Values may come from Python, NumPy, torch, JAX or TensorFlow. An omitted step is the
    trainer's, or else one more than the tag's last. Events are written within a second, or
    `flush_secs` if that is less. The queue is bounded by its size, so `max_queue` has no effect.
    `purge_step` hides what earlier sessions logged from that step on. As in tensorboardX,
    `logdir` is another name for `log_dir`, and `write_to_disk=False` writes nothing.
    """

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Step = None,
        walltime: Time = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        if new_style:
            self._add(
                tag, global_step, walltime, _plugins.scalar_tensor, scalar_value, double_precision
            )
        elif (number := quick_float(scalar_value)) is None:
            self._add(tag, global_step, walltime, Call.scalar, scalar_value)
        else:
            step = self._step(tag, global_step)
            now = time.time() if walltime is None else float(walltime)
            self._outbox.put(self._file, (now, step, self._encoded_tags[tag], number))

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Several curves in one chart. Each key is a run of its own, `<main_tag>_<key>`."""
        runs = [sub_run(f"{str(main_tag).replace('/', '_')}_{key}") for key in tag_scalar_dict]
        step = self._step(main_tag, global_step, runs)
        now = time.time() if walltime is None else walltime
        for run, value in zip(runs, tag_scalar_dict.values(), strict=True):
            self._add(main_tag, step, now, Call.scalar, value, file=self._outbox.file(run))

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Step = None, walltime: Time = None
    ) -> None:
        """An array for `read_events`. TensorBoard has no dashboard for it."""
        self._add(tag, global_step, walltime, _plugins.tensor, tensor)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Step = None,
        bins: Any = "tensorflow",
        walltime: Time = None,
        max_bins: int | None = None,
    ) -> None:
        """The finite values. `bins` is "tensorflow", or whatever `numpy.histogram` takes."""
        self._add(tag, global_step, walltime, _histograms.histogram, values, bins, max_bins)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """A histogram binned elsewhere. `bucket_limits` are the right edges."""
        arguments = (min, max, num, sum, sum_squares), bucket_limits, bucket_counts
        self._add(tag, global_step, walltime, _histograms.raw_histogram, *arguments)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "CHW",
    ) -> None:
        """Pixels are uint8, or run from 0 to 1."""
        self._add(tag, global_step, walltime, _media.image, img_tensor, dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch, or a list of images of one size, tiled eight to a row."""
        first = img_tensor[0] if isinstance(img_tensor, list) and img_tensor else None
        if getattr(first, "ndim", None) == len(dataformats):
            dataformats = f"N{dataformats}"
        self._add(tag, global_step, walltime, _media.image, img_tensor, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Step = None,
        walltime: Time = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Sequence[str] | None = None,
    ) -> None:
        """`box_tensor` is [boxes, 4]: left, top, right and bottom, in pixels."""
        arguments = img_tensor, box_tensor, rescale, dataformats, labels
        self._add(tag, global_step, walltime, _media.image_with_boxes, *arguments)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Step = None,
        close: bool = True,
        walltime: Time = None,
    ) -> None:
        """A matplotlib figure, or a list of them."""
        batch = _media.render_figures(Call(tag, self._warned), figure, close)
        self.add_images(tag, batch, global_step, walltime, "NHWC")

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Step = None,
        fps: float = 4,
        walltime: Time = None,
    ) -> None:
        """[videos, time, channels, height, width], shown as one animated GIF."""
        self._add(tag, global_step, walltime, _media.video, vid_tensor, fps)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Step = None,
        sample_rate: int = 44100,
        walltime: Time = None,
    ) -> None:
        """Samples from -1 to 1. With two axes, the shorter one holds the channels."""
        self._add(tag, global_step, walltime, _media.audio, snd_tensor, sample_rate)

    def add_text(
        self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None
    ) -> None:
        """TensorBoard renders the text as Markdown."""
        self._add(tag, global_step, walltime, _plugins.text, redacted(text_string))

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Draw one forward pass of `model`, which changes nothing. `use_strict_trace` is unused."""
        self._put(_graphs.torch_graph(model, input_to_model, verbose))

    def add_onnx_graph(self, prototxt: StrPath) -> None:
        self._put(_graphs.onnx_graph(prototxt))

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Step = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """[points, dimensions] for the projector, with a label and an NCHW image for each."""
        step, call = self._step(tag, global_step), Call(tag, self._warned)
        if not isinstance(outbox := self._outbox, Wastebasket):
            _projector.add_embedding(call, outbox, step, mat, metadata, metadata_header, label_img)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        """Labels are 0 or 1, and predictions are probabilities."""
        arguments = labels, predictions, num_thresholds, weights
        self._add(tag, global_step, walltime, _plugins.pr_curve, *arguments)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Step = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: Time = None,
    ) -> None:
        """A curve computed elsewhere. The lists' length is the number of thresholds."""
        positives = true_positive_counts, false_positive_counts
        rows = *positives, true_negative_counts, false_negative_counts, precision, recall
        self._add(tag, global_step, walltime, _plugins.raw_pr_curve, *rows)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Any]]) -> None:
        """{category: {title: ["Multiline", tags] or ["Margin", [value, lower, upper]]}}

        Charts add up over calls, since TensorBoard shows only a run's last layout.
        """
        merged = self._layout | {
            category: {**self._layout.get(category, {}), **charts}
            for category, charts in layout.items()
        }
        self._put(_plugins.custom_scalars(Call("custom scalars", self._warned), merged))
        self._layout = merged

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: Step = None,
        walltime: Time = None,
    ) -> None:
        """Vertices, colors (0 to 255) and faces (vertex numbers) are each [batch, n, 3]."""
        self._add(tag, global_step, walltime, _plugins.mesh, vertices, colors, faces, config_dict)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: Step = None,
        *,
        name: str | None = None,
    ) -> None:
        """Make this run a row of the HParams dashboard, with every scalar in or below it.

        A run has one set of hparams, so `run_name` or a second, different set starts a sub-run.
        TensorBoard infers each domain from the runs, and `hparam_domain_discrete` has no effect.
        `name` is tensorboardX's word for `run_name`.
        """
        if not isinstance(hparam_dict, Mapping) or not isinstance(metric_dict, Mapping):
            raise GlassrunError("add_hparams expected two dicts: the settings and the metrics.")
        cells = redacted(_plugins.hparam_cells(redacted(hparam_dict)))
        if run_name := run_name or name:
            run = sub_run(run_name, inside=self._outbox.folder)
        else:
            run = "." if self._hparams in (None, cells) else str(time.time())
        if run == ".":
            self._hparams = cells
        file = self._outbox.file(run)
        for tag, value in metric_dict.items():
            self._add(tag, global_step, None, Call.scalar, value, file=file)
        self._put(_plugins.hparams(cells, finished=bool(metric_dict)), file)
        self.flush()
