"""A federation's certificate authority, the server's certificate, and the sites' keys."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsim.common.errors import InputError
from fedsim.deployment.address import Address

Key = ec.EllipticCurvePrivateKey
_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS, SERVER_DAYS = 3650, 730
_SLACK = timedelta(days=1)  # so that a slow clock is reported as that, and not as a certificate from the future


class Authority(NamedTuple):
    key: Key
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> "Authority":
        key, name = new_key(), _name("fedsim authority")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs certificates only
        draft = _draft(name, name, key, _AUTHORITY_DAYS).add_extension(usage, critical=True)
        return cls(key, draft.add_extension(x509.BasicConstraints(True, 0), critical=True).sign(key, hashes.SHA256()))

    def certify(self, key: Key, address: Address, days: float = SERVER_DAYS) -> x509.Certificate:
        host = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
        return (
            _draft(_name("fedsim server"), self.certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(False, None), critical=True)
            .add_extension(x509.SubjectAlternativeName([host]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
            .sign(self.key, hashes.SHA256())
        )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(subject: x509.Name, issuer: x509.Name, key: Key, days: float) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _SLACK)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: Key) -> bytes:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def certificate_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(_PEM)


def read_key(path: Path) -> Key:
    try:
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), Key):
            return key
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise InputError(f"{path}: it is missing, unreadable or not an elliptic-curve key. Copy the kit again.")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path}: it is missing, unreadable or not a certificate in PEM form. Restore it.") from None
