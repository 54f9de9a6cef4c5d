from .model_file import read_model as read_model
from .model_writer import model_text as model_text
from .results import load as load
from .results import save as save
from .tables import read_table as read_table
