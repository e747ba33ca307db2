"""Records linear layers, with the kernels that suit each matrix's format."""

import numpy as np

from ringmill.actors.config import EngineConfig
from ringmill.actors.executor.backends.cpu import int8, linear
from ringmill.actors.executor.backends.cpu.linear import Addend, Epilogue
from ringmill.actors.executor.backends.cpu.matrices import GROUP, Matrix
from ringmill.actors.executor.backends.cpu.quantized import activations
from ringmill.actors.executor.backends.cpu.quantized.linear import QuantizedLinear, quantized_linear
from ringmill.actors.executor.backends.cpu.quantized.matrices import QuantizedMatrix
from ringmill.actors.executor.backends.cpu.recorder import AnyMatrix, Recorder, Tensor
from ringmill.actors.executor.parallel.strips import STRIP, ceil_div

_MIN_PIECES_PER_THREAD = 4
_QUANTIZED_PIECES_PER_THREAD = 8
_WIDEST_BAND = 16  # in strips


class LinearStages:
    """Adds the stages of a linear layer: the rounding of its input if need be, and its product."""

    def __init__(self, config: EngineConfig, recorder: Recorder) -> None:
        self._recorder = recorder
        self._model = config.model
        self._threads = config.threads
        most_rows = config.max_step_tokens * max(1, config.model.experts.chosen)
        self._int16_scales = np.ones(most_rows, np.float32)
        self._unit_scales = np.ones(most_rows, np.float32)

    def multiply(
        self, x: Tensor, matrix: AnyMatrix, addend: Addend, epilogue: Epilogue, out: Tensor
    ) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            self._multiply_quantized(x, matrix, addend, epilogue, out)
        else:
            self._multiply_floats_or_int8(x, matrix, addend, epilogue, out)
        return out

    def _multiply_floats_or_int8(
        self, x: Tensor, matrix: Matrix, addend: Addend, epilogue: Epilogue, out: Tensor
    ) -> None:
        recorder = self._recorder
        extent = recorder.extent
        if len(matrix.scales):
            kernel = int8.linear
            x = self._as_int16(x)
            scales = self._int16_scales
        else:
            kernel = linear.linear
            scales = self._unit_scales
        variants = (extent.ranges_if_many_rows, 1), (extent.ranges_if_few_rows, self._few_rows_band(matrix))
        for range_count, band in variants:
            job = linear.Linear(
                x.values,
                scales,
                matrix,
                addend,
                out.values,
                extent.row_ranges,
                band,
                epilogue.value,
                self._model.activation_slope,
                self._model.activation_limit,
                recorder.scratch,
            )
            recorder.program.add(kernel, job, range_count, across=ceil_div(matrix.across, band))

    def _multiply_quantized(
        self, x: Tensor, matrix: QuantizedMatrix, addend: Addend, epilogue: Epilogue, out: Tensor
    ) -> None:
        recorder = self._recorder
        extent = recorder.extent
        records = recorder.tensor(matrix.blocks * activations.RECORD_BYTES, np.uint8)
        rounding = activations.RoundActivations(
            x.values, x.width, matrix.order, records.values, extent.rows, recorder.scratch
        )
        recorder.add_rowwise(activations.round_activations, rounding)
        # Long pieces are prefetched better, and short ones are shared more evenly.
        band = min(max(1, matrix.across // (_QUANTIZED_PIECES_PER_THREAD * self._threads)), _WIDEST_BAND)
        job = QuantizedLinear(
            records.values,
            extent.rows,
            self._unit_scales,
            matrix,
            addend,
            out.values,
            extent.row_ranges,
            band,
            epilogue.value,
            self._model.activation_slope,
            self._model.activation_limit,
            recorder.scratch,
        )
        recorder.program.add(quantized_linear, job, extent.range_count, across=ceil_div(matrix.across, band))

    def _as_int16(self, x: Tensor) -> Tensor:
        """Each row's scale goes in `_int16_scales`."""
        recorder = self._recorder
        out = recorder.tensor(ceil_div(x.width, GROUP) * GROUP, np.int16)
        job = int8.Quantize(x.values, out.values, self._int16_scales, recorder.extent.rows)
        recorder.add_rowwise(int8.quantize, job)
        return out

    def _few_rows_band(self, matrix: Matrix) -> int:
        """The strips in a piece: as many as a GEMV takes, unless that would leave threads short of pieces."""
        parts: int = matrix.bias.shape[1] // (matrix.across * STRIP)
        band = linear.GEMV_PANELS // parts
        return band if matrix.across >= _MIN_PIECES_PER_THREAD * self._threads * band else 1
