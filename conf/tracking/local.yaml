uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}  # the MLflow store: MLFLOW_TRACKING_URI, or else a SQLite file in the working folder
