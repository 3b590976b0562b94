"""Gaussian kernel ridge regression with closed-form leave-one-group-out predictions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsl_crossfit.groups import get_block_entries, list_group_blocks
from wsl_crossfit.progress import ProgressLogger
from wsl_crossfit.scaling import Scaler

CHUNK_ROW_COUNT = 4096
K_MEANS_STEP_COUNT = 3
NYSTROM_JITTER = 1e-3


@dataclass(frozen=True)
class KernelConfig:
    """The kernel exp(-|s(x) - s(x′)|²) for the scaler s, and the ridge penalty."""

    scaler: Scaler
    penalty: float  # λ


@dataclass(frozen=True)
class KernelRegressor:
    centers: Tensor
    """(m, d) scaled features."""
    coefficients: Tensor
    """(m, K)"""

    def predict(self, inputs: Tensor) -> Tensor:
        """Return (M, K) scores for (M, d) scaled features."""
        return compute_kernel(inputs, self.centers) @ self.coefficients


class ExactRidge:
    """Implements `Smoother` in O(N³) time and O(N²) memory."""

    def __init__(
        self, features: Tensor, config: KernelConfig, row_weights: Tensor, groups: Tensor
    ) -> None:
        self.centers = config.scaler.transform(features)
        kernel = compute_kernel(self.centers, self.centers)
        kernel.diagonal().copy_(1 + config.penalty / row_weights.clamp_min(1e-6))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))  # A
        self.diagonal = inverse.diagonal().clone()[:, None]
        self.blocks = [
            (rows, inverse[get_block_entries(rows)]) for rows in list_group_blocks(groups)
        ]
        self.matrix = inverse.div_(-self.diagonal).contiguous()  # -A_ij / A_ii
        for rows, block in self.blocks:  # For a group G, the rows are -(A_GG)⁻¹ A_Gj instead.
            self.matrix[rows] = torch.linalg.inv(block / self.diagonal[rows]) @ self.matrix[rows]
            self.matrix[get_block_entries(rows)] = 0
        self.matrix.fill_diagonal_(0)

    def predict_leave_one_out(self, targets: Tensor) -> Tensor:
        return self.matrix @ targets

    def fit_regressor(self, targets: Tensor) -> KernelRegressor:
        residuals = targets - self.matrix @ targets
        coefficients = self.diagonal * residuals
        for rows, block in self.blocks:
            coefficients[rows] = block @ residuals[rows]
        return KernelRegressor(self.centers, coefficients)


class NystromRidge:
    """Implements `Smoother` with (m, d) scaled landmarks, in O(N m²) time and O(N m) memory."""

    def __init__(
        self,
        features: Tensor,
        config: KernelConfig,
        row_weights: Tensor,
        groups: Tensor,
        landmarks: Tensor,
        progress: ProgressLogger,
    ) -> None:
        self.centers = landmarks
        self.row_weights = row_weights[:, None]
        identity = torch.eye(len(self.centers), dtype=torch.float64, device=features.device)
        kernel = compute_kernel(self.centers.double(), self.centers.double())
        whitening = _compute_inverse_root(kernel + NYSTROM_JITTER * identity)
        self.basis = features.new_empty(len(features), len(self.centers))
        gram = config.penalty * identity
        for chunk, basis, weights in zip(
            *(rows.split(CHUNK_ROW_COUNT) for rows in (features, self.basis, self.row_weights)),
            strict=True,
        ):
            progress.report_stage("computing the kernel basis")
            basis.copy_(compute_kernel(config.scaler.transform(chunk), self.centers) @ whitening)
            gram += basis.T @ (weights * basis)
        rotation = _compute_inverse_root(gram)
        for basis in self.basis.split(CHUNK_ROW_COUNT):
            progress.report_stage("orthogonalizing the kernel basis")
            basis.copy_(basis @ rotation)
        self.projection = whitening @ rotation
        # The hat matrix is basis · basisᵀ · diag(row_weights), and this is its diagonal.
        self.leverages = self.basis.norm(dim=1, keepdim=True).square() * self.row_weights
        self.leverages.clamp_(max=0.999)
        self.blocks = [(rows, self._invert_block(rows)) for rows in list_group_blocks(groups)]

    def predict_leave_one_out(self, targets: Tensor) -> Tensor:
        errors = (self.basis @ self._project_targets(targets)).sub_(targets)
        held_out_errors: Tensor = errors / (1 - self.leverages)
        for rows, inverse in self.blocks:
            held_out_errors[rows] = inverse @ errors[rows]
        return held_out_errors.add_(targets)

    def fit_regressor(self, targets: Tensor) -> KernelRegressor:
        return KernelRegressor(self.centers, self.projection @ self._project_targets(targets))

    def _invert_block(self, rows: Tensor) -> Tensor:
        """Return (G, S, S) matrices (I - H_GG)⁻¹ for the hat matrix H and (G, S) `rows`."""
        basis = self.basis[rows]
        hat = basis @ (basis * self.row_weights[rows]).mT
        inverse: Tensor = torch.linalg.inv(torch.eye(rows.shape[1], device=rows.device) - hat)
        return inverse

    def _project_targets(self, targets: Tensor) -> Tensor:
        return ((self.row_weights * targets).T @ self.basis).T


def find_landmarks(inputs: Tensor, landmark_count: int) -> Tensor:
    """Return (m, d) k-means centroids of (N, d) inputs that are in random order."""
    landmarks = inputs[:landmark_count].clone()
    for _ in range(K_MEANS_STEP_COUNT):
        chunks = inputs.split(CHUNK_ROW_COUNT)
        nearest = torch.cat([compute_squared_distances(c, landmarks).argmin(1) for c in chunks])
        # The previous centroid counts as one member, which keeps an empty cluster defined.
        counts = nearest.bincount(minlength=len(landmarks)) + 1
        landmarks = landmarks.index_add(0, nearest, inputs) / counts[:, None]
    return landmarks


def compute_squared_distances(inputs: Tensor, centers: Tensor) -> Tensor:
    """Return (M, m) squared Euclidean distances between (M, d) and (m, d) rows."""
    distances = torch.addmm(centers.square().sum(1), inputs, centers.T, alpha=-2)
    return distances.add_(inputs.square().sum(1, keepdim=True)).clamp_min_(0)


def compute_kernel(inputs: Tensor, centers: Tensor) -> Tensor:
    # The bound avoids subnormal numbers, which slow matrix products on a CPU.
    return compute_squared_distances(inputs, centers).clamp_max_(20).neg_().exp_()


def normalize_bandwidth(scaler: Scaler, features: Tensor, median: float) -> Scaler:
    """Rescale `scaler` so that distinct rows of `features` have this median squared distance."""
    inputs = scaler.transform(features)
    distances = compute_squared_distances(inputs[:: len(inputs) // 128 + 1], inputs)
    distances = distances[distances > 1e-5 * distances.mean()]
    if len(distances) == 0:
        return scaler
    return scaler.multiply_columns((median / distances.median()).sqrt().expand(features.shape[1]))


def compute_column_relevance(regressor: KernelRegressor, generator: torch.Generator) -> Tensor:
    """Return (d,) mean squared gradients of the regressor at a subset of its centers.

    This is the diagonal of the average gradient outer product (Radhakrishnan et al. 2024).
    """
    centers, coefficients = regressor.centers, regressor.coefficients
    inputs = centers[:: len(centers) // 256 + 1]
    kernel = compute_kernel(inputs, centers)
    coefficients = sketch_columns(coefficients, 8, generator)
    relevance = torch.zeros_like(centers[0])
    for column in coefficients.T:
        terms = kernel * column
        relevance += (terms @ centers - terms.sum(1, keepdim=True) * inputs).square().mean(0)
    return relevance


def sketch_columns(matrix: Tensor, column_count: int, generator: torch.Generator) -> Tensor:
    """Reduce (N, K) `matrix` to at most `column_count` columns by a Gaussian random projection."""
    if matrix.shape[1] <= column_count:
        return matrix
    return matrix @ torch.randn(matrix.shape[1], column_count, generator=generator).to(matrix)


def _compute_inverse_root(matrix: Tensor) -> Tensor:
    """Return a float32 R for which R Rᵀ is the inverse of the positive definite `matrix`."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    factor = torch.linalg.cholesky(matrix)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse.T.float()
