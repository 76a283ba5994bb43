# One image for the scheduler, the workers, the job and the Kubernetes launcher. From the project's root:
#   docker build -f deploy/Dockerfile -t distfactor:0.1.0 .
FROM python:3.14.8-slim-trixie

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

COPY deploy/requirements.txt /src/requirements.txt
RUN pip install --no-deps --requirement /src/requirements.txt

COPY pyproject.toml README.md LICENSE /src/
COPY distfactor /src/distfactor
RUN pip install --no-deps --no-build-isolation /src && pip check

COPY jobs /jobs
COPY deploy/kubernetes/launch.py /launch.py

RUN useradd --uid 10001 --user-group --no-create-home distfactor && install -d -o distfactor -g distfactor /data
USER 10001:10001
WORKDIR /data

# Numba compiles kernels for the CPU that runs them, so they are cached on the volume and not in the image.
ENV NUMBA_CACHE_DIR=/data/kernels HOME=/tmp

CMD ["distfactor", "--help"]
