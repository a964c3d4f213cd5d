/* Loads a private key with OpenSSL, signs, frees the key, and verifies with the public key. */
// cc: -lcrypto
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <stdio.h>

#include "../../../guest-tools/include/relog_taint.h"

static const unsigned char message[] = "attack at dawn";

static int sign(const char *path, unsigned char *signature, size_t *length) {
    BIO *file = BIO_new_file(path, "r");
    EVP_PKEY *key = PEM_read_bio_PrivateKey(file, NULL, NULL, NULL);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    int done = key && EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) == 1 &&
               EVP_DigestSign(context, signature, length, message, sizeof message) == 1;
    EVP_MD_CTX_free(context);
    EVP_PKEY_free(key);
    BIO_free(file);
    return done;
}

static int verify(const char *path, const unsigned char *signature, size_t length) {
    BIO *file = BIO_new_file(path, "r");
    EVP_PKEY *key = PEM_read_bio_PUBKEY(file, NULL, NULL, NULL);
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    return key && EVP_DigestVerifyInit(context, NULL, EVP_sha256(), NULL, key) == 1 &&
           EVP_DigestVerify(context, signature, length, message, sizeof message) == 1;
}

int main(int argc, char **argv) {
    unsigned char signature[512];
    size_t length = sizeof signature;
    if (argc != 3 || !sign(argv[1], signature, &length))
        return 1;
    relog_untaint(&length, sizeof length);
    relog_untaint(signature, length);
    puts("signed");
    fflush(stdout);
    puts(verify(argv[2], signature, length) ? "verified" : "forged");
    return 0;
}
