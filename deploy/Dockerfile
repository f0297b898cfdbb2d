# This file has never been built or run. From the repository's root:
#   docker build -f deploy/Dockerfile -t omni-backend .
ARG TRITON=25.10
FROM nvcr.io/nvidia/tritonserver:${TRITON}-py3

# Every dependency but nvidia-pytriton, since the image has its own Triton. The versions are those that CI tests.
COPY pyproject.toml constraints.txt /src/
COPY deploy/constraints.txt /src/deploy/
RUN python3 -c "import tomllib; p = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
extras = [d for e in ('gateway', 'speech', 'tracing', 'video') for d in p['optional-dependencies'][e]]; \
print(*(d for d in p['dependencies'] + extras if 'pytriton' not in d), sep='\n')" > /src/requirements.txt \
    && pip install --no-cache-dir -c /src/deploy/constraints.txt -r /src/requirements.txt
# torch's cuDNN lacks this library and looks for it by name. It would find the image's newer one, and then crash.
RUN find / -xdev -name 'libcudnn_engines_tensor_ir.so*' -not -path '*/nvidia/cudnn/*' -delete && ldconfig
COPY README.md LICENSE /src/
COPY client /src/client
COPY omni_backend /src/omni_backend
RUN pip install --no-cache-dir --no-deps /src && rm -r /src

EXPOSE 8000 8001 8002 9000
HEALTHCHECK --start-period=30m CMD ["python3", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9000/health')"]
ENTRYPOINT ["omni", "serve", "--host=0.0.0.0", "--openai-port=9000"]
