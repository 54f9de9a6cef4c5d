from . import models as models
from .api import statistics as statistics
from .api.chain import ContinuousChain as ContinuousChain
from .api.chain import MarkovChain as MarkovChain
from .api.gaussian import gaussian_process as gaussian_process
from .api.ranking import pagerank as pagerank
from .api.text import TextModel as TextModel
from .api.walks import count_self_avoiding_walks as count_self_avoiding_walks
from .api.walks import self_avoiding_walk as self_avoiding_walk
from .errors import AccuracyWarning as AccuracyWarning
from .errors import ModelError as ModelError
from .errors import SimulationError as SimulationError
from .errors import SpeedWarning as SpeedWarning

__version__: str
