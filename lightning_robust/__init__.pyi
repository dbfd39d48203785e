from .attacks.gradient import IFGSM as IFGSM
from .attacks.gradient import PGD as PGD
from .attacks.torchattack import TorchAttack as TorchAttack
from .attacks.uniform import Uniform as Uniform
from .bounds.kl import kl_inverse as kl_inverse
from .callbacks.adversarial_training import AdversarialTraining as AdversarialTraining
from .callbacks.attack import AttackCallback as AttackCallback
from .callbacks.bound_logger import BoundLogger as BoundLogger
from .data.pac_bayes import PacBayesDataModule as PacBayesDataModule
from .metrics.astuteness import Astuteness as Astuteness
from .modules.nonparametric import HistogramModule as HistogramModule
from .modules.nonparametric import KernelModule as KernelModule
from .modules.nonparametric import KNNModule as KNNModule
from .modules.posterior import PosteriorModule as PosteriorModule
from .modules.prior import PriorModule as PriorModule
from .neighbors.pruning import prune as prune
from .results.certificate import Certificate as Certificate
from .results.pruning import Pruning as Pruning
from .results.radii import Radii as Radii
from .threat import Threat as Threat
from .tracking.logger import mlflow_logger as mlflow_logger
from .workflows.audit import audit as audit
from .workflows.certify import certify as certify
from .workflows.fit_and_certify import fit_and_certify as fit_and_certify
from .workflows.runs import load_run as load_run

__version__: str
