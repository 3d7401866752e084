"""What every store-backed module of one model has in common."""

from deltafin.client.blocks.products import LocalProducts, Products
from deltafin.client.blocks.routers import Routers
from deltafin.client.kernels.backend import Backend
from deltafin.client.weights.weights import Weights


class Runtime:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.weights = weights
        self.backend = backend
        self.routing = Routers(weights)
        self.local = LocalProducts(weights, backend)
        self.products: Products = self.local
        """A pool replaces it once the model is built, so modules look it up at each call."""
