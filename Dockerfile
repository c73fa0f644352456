# The controller's image, without the sandbox. Both stages are Debian 12, so their glibc agrees.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
COPY crds crds
COPY config config
# Shown in karpenter_build_info.
ARG TENON_COMMIT
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --no-default-features && cp target/release/tenon /tenon

# Holds libc and the CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /tenon /tenon
USER 65532:65532
ENTRYPOINT ["/tenon"]
CMD ["run"]
