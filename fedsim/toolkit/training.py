"""Parts of local training and of a server's step."""

from fedsim.core.flower.stock import BAD_SHARE, count_bad, has_enough_replies
from fedsim.core.round import as_metric
from fedsim.core.scores import Scores
from fedsim.core.topology.mixing import Mixing
from fedsim.models.estimator import Estimator
from fedsim.models.modules import layer_of, watching
from fedsim.models.networks import image_shape, mlp
from fedsim.training.binding import bind_client
from fedsim.training.minibatches import NO_ROW, count_steps, draw_rows, plan_batches
from fedsim.training.optimizers import adamw, remembering
from fedsim.training.sequential import descend
from fedsim.training.server_optimizer import Moments, server_step
from fedsim.training.shared_backbone import SharedBackboneTrainer
from fedsim.transforms.privacy.accounting import Accountant, Releases
