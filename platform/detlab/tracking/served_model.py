"""The code of a registered model. MLflow copies this file into the model, and runs it when the model is loaded."""

import base64
import binascii
from typing import Any

import mlflow.models
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.model import PythonModel, PythonModelContext

import detlab
from detlab_pipelines.errors import DataError


class ServedDetector(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.predictor = detlab.load(context.artifacts["checkpoint"], **context.model_config)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        """Return `boxes`, `scores`, `names` and `category_ids` for each encoded image in `model_input`'s one column."""
        try:
            results = self.predictor(map(_decode_base64, model_input.iloc[:, 0]))
        except DataError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return [
            {
                "boxes": result.boxes.tolist(),
                "scores": result.scores.tolist(),
                "names": list(result.names),
                "category_ids": list(result.category_ids),
            }
            for result in results
        ]


def _decode_base64(image: bytes) -> bytes:
    """Return bytes, since a str would be read as a path. MLflow decodes base64 in dataframes, but not in `inputs`."""
    try:
        return base64.b64decode(image, validate=True)
    except binascii.Error:
        return bytes(image)


mlflow.models.set_model(ServedDetector())
